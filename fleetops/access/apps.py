from importlib import import_module

from django.apps import AppConfig


class AccessConfig(AppConfig):
    name = "fleetops.access"

    def ready(self) -> None:
        # For its receivers.
        import_module("fleetops.access.logins")
