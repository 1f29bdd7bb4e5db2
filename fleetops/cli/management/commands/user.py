import sys
from argparse import ArgumentParser
from typing import Any

from django.utils import timezone

from fleetops.access.models import Grant, User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.access.users import add_user, random_password
from fleetops.cli import base
from fleetops.fleets.models import Fleet


class Command(base.SiteCommand):
    help = "Add or list users. A new user holds no scope until given a grant."
    example = "user add maria"

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = base.add_action(actions, "add", "add a user, and print a random password")
        add.add_argument("name", metavar="NAME")
        add.add_argument(
            "--admin", action="store_true", help="holds every scope, and manages users and fleets"
        )
        add.add_argument(
            "--password-stdin", action="store_true", help="read the password from standard input"
        )
        base.add_json(base.add_action(actions, "list", "list the users and their grants"))

    def run(self, actor: User, options: dict[str, Any]) -> None:
        require(actor, ADMINISTER)
        if options["action"] == "list":
            self._list(options)
            return
        chosen = options["password_stdin"]
        # Editors on Windows begin a file with a byte-order mark, and end its lines with CRLF.
        password = sys.stdin.readline().removeprefix("\ufeff").rstrip("\r\n") if chosen else random_password()
        user = add_user(options["name"], password, admin=options["admin"])
        self.stdout.write(f"Added {user}." + ("" if chosen else f" Password, shown once: {password}"))

    def _list(self, options: dict[str, Any]) -> None:
        fleet_names = dict(Fleet.objects.values_list("id", "name"))

        def describe(grant: Grant) -> str:
            where = f" on {fleet_names[grant.fleet_id]}" if grant.fleet_id else ""
            return (
                grant.scope
                + where
                + (f" until {grant.expires_at:%Y-%m-%d %H:%M} UTC" if grant.expires_at else "")
            )

        users = [
            {
                "name": user.username,
                "admin": user.is_superuser,
                "grants": [describe(grant) for grant in user.grants.exclude(expires_at__lte=timezone.now())],
            }
            for user in User.objects.order_by("username")
        ]
        self.write_list("users", users, as_json=options["json"])
