"""The Django app's configuration."""

from importlib import import_module

from django.apps import AppConfig


class AccessConfig(AppConfig):
    name = "fleetops.access"

    def ready(self) -> None:
        # Importing it connects its signal receivers.
        import_module("fleetops.access.logins")
