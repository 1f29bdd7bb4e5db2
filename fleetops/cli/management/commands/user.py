"""`fleetops user` manages users."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction
from typing import Any

from django.db import transaction

from fleetops.access import users
from fleetops.access.grants import describe_grants
from fleetops.access.models import User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.cli import base
from fleetops.cli.flags import common
from fleetops.fleets.models import Fleet
from fleetops.record import signers


class Command(base.SiteCommand):
    help = "Add, list, change, disable or remove users. A new user has no permissions until you `grant` some."
    example = """
        user add maria --ssh-key maria.pub
        user set maria --email maria@example.org
        user list
        user disable maria
        user enable maria
        user remove maria
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = base.add_subcommand(actions, "add", "add a user, and print a random password")
        add.add_argument("name", metavar="NAME")
        add.add_argument("--admin", action="store_true", help="has every scope; manages users and fleets")
        add.add_argument("--password-stdin", action="store_true", help="read the password from stdin instead")
        add.add_argument("--ssh-key", type=common.text_file, metavar="FILE", help="their public signing key")
        add.add_argument("--agent-of", metavar="PERSON", help="it is a program, and PERSON is responsible")
        add.add_argument("--email", default="", help="the address that a single sign-on proxy sends")
        change = base.add_subcommand(actions, "set", "change a user")
        change.add_argument("name", metavar="NAME")
        change.add_argument("--admin", action=BooleanOptionalAction)
        change.add_argument("--email", help="the address that a single sign-on proxy sends")
        base.add_json(base.add_subcommand(actions, "list", "list the users and their grants"))
        for action, summary in (
            ("disable", "log a user out and revoke their API keys, at once"),
            ("enable", "let a disabled user log in again, with the grants that they had"),
            ("remove", "disable a user permanently, and retire their signing keys; their entries stay"),
        ):
            base.add_subcommand(actions, action, summary).add_argument("name", metavar="NAME")

    def run(self, actor: User, options: dict[str, Any]) -> None:
        require(actor, ADMINISTER)
        getattr(self, f"_{options['action']}")(actor, options)

    def _add(self, actor: User, options: dict[str, Any]) -> None:
        name, admin, email = options["name"], options["admin"], options["email"]
        password = users.random_password()
        if chosen := options["password_stdin"]:
            # Editors on Windows begin a file with a byte-order mark, and end its lines with CRLF.
            password = sys.stdin.readline().removeprefix("\ufeff").rstrip("\r\n")
        responsible = None if options["agent_of"] is None else users.user_named(options["agent_of"])
        with transaction.atomic():
            user = users.add_user(name, password, admin=admin, responsible=responsible, email=email, by=actor)
            if options["ssh_key"] is not None:
                self.write_entry(signers.add_signer(actor, user, signers.public_key_in(options["ssh_key"])))
        self.stdout.write(f"Added {user}." + ("" if chosen else f" Password, shown once: {password}"))

    def _set(self, actor: User, options: dict[str, Any]) -> None:
        user = users.any_user_named(options["name"])
        self.stdout.write(users.change_user(actor, user, admin=options["admin"], email=options["email"]))

    def _disable(self, actor: User, options: dict[str, Any]) -> None:
        users.disable_user(actor, user := users.any_user_named(options["name"]))
        self.stdout.write(f"Disabled {user}. They are logged out, and their API keys are revoked.")

    def _enable(self, actor: User, options: dict[str, Any]) -> None:
        users.enable_user(actor, user := users.any_user_named(options["name"]))
        self.stdout.write(f"{user} can log in again, and create new API keys.")

    def _remove(self, actor: User, options: dict[str, Any]) -> None:
        signers.remove_with_keys(actor, user := users.any_user_named(options["name"]))
        self.stdout.write(f"Removed {user}. Their entries stay, and nobody else can take the name.")

    def _list(self, actor: User, options: dict[str, Any]) -> None:
        fleet_names = Fleet.objects.names()
        rows = [
            {
                "name": user.username,
                "admin": user.is_superuser,
                "agent_of": user.responsible and user.responsible.username,
                "grants": describe_grants(user.grants.all(), fleet_names),
                "groups": sorted(group.name for group in user.groups.all()),
                "email": user.email,
                "disabled": not user.is_active,
            }
            for user in User.objects.filter(removed=False)
            .select_related("responsible")
            .prefetch_related("grants", "groups")
            .order_by("username")
        ]
        self.write_list("users", rows, as_json=options["json"])
