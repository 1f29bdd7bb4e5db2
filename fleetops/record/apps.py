"""The Django app's configuration."""

from django.apps import AppConfig
from django.db.models.signals import post_migrate


class RecordConfig(AppConfig):
    name = "fleetops.record"

    def ready(self) -> None:
        from fleetops.record import triggers

        post_migrate.connect(triggers.install, sender=self)
