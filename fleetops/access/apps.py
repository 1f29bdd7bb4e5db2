"""The Django app's configuration."""

from importlib import import_module

from django.apps import AppConfig
from django.db.models.signals import post_migrate, pre_migrate


class AccessConfig(AppConfig):
    name = "fleetops.access"

    def ready(self) -> None:
        from fleetops.access import changes

        pre_migrate.connect(changes.uninstall, sender=self)
        post_migrate.connect(changes.install, sender=self)
        # Importing it connects its signal receivers.
        import_module("fleetops.access.logins")
