"""Disables Django's `createsuperuser`, which skips the audit log and can skip the password rules."""

from typing import Any

from django.contrib.auth.management.commands import createsuperuser

from fleetops.errors import Refusal


class Command(createsuperuser.Command):
    help = "Not available. Run `fleetops user add NAME --admin`."
    requires_system_checks: list[str] = []
    requires_migrations_checks = False

    def handle(self, *args: Any, **options: Any) -> None:
        raise Refusal("`createsuperuser` would skip the audit log. Run: fleetops user add NAME --admin")
