import sys
from argparse import ArgumentParser
from typing import Any

from django.db import transaction
from django.utils import timezone

from fleetops.access.models import Grant, User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.access.users import add_user, random_password, remove_user, user_named
from fleetops.cli import arguments, base
from fleetops.fleets.models import Fleet
from fleetops.record import log, signers
from fleetops.record.models import Signer


class Command(base.SiteCommand):
    help = "Add, list or remove users. A new user holds no scope until given a grant."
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
        add.add_argument(
            "--ssh-key", type=arguments.text_file, metavar="FILE", help="their public key, to sign with"
        )
        add.add_argument("--agent-of", metavar="PERSON", help="a program, and the person who answers for it")
        base.add_json(base.add_action(actions, "list", "list the users and their grants"))
        remove = base.add_action(actions, "remove", "end a user's logins and keys; their entries stay")
        remove.add_argument("name", metavar="NAME")

    def run(self, actor: User, options: dict[str, Any]) -> None:
        require(actor, ADMINISTER)
        {"add": self._add, "list": self._list, "remove": self._remove}[options["action"]](actor, options)

    def _add(self, actor: User, options: dict[str, Any]) -> None:
        chosen = options["password_stdin"]
        # Editors on Windows begin a file with a byte-order mark, and end its lines with CRLF.
        password = sys.stdin.readline().removeprefix("\ufeff").rstrip("\r\n") if chosen else random_password()
        responsible = None if options["agent_of"] is None else user_named(options["agent_of"])
        with transaction.atomic():
            user = add_user(options["name"], password, admin=options["admin"], responsible=responsible)
            if options["ssh_key"] is not None:
                self.write_entry(signers.add_signer(actor, user, signers.public_key_in(options["ssh_key"])))
        self.stdout.write(f"Added {user}." + ("" if chosen else f" Password, shown once: {password}"))

    def _remove(self, actor: User, options: dict[str, Any]) -> None:
        with log.appending():
            remove_user(user := user_named(options["name"]))
            for signer in Signer.objects.filter(principal=user.username, retired=None):
                signers.retire_signer(actor, signer.fingerprint)
        self.stdout.write(f"Removed {user}. Their entries stay, and nobody else can take the name.")

    def _list(self, actor: User, options: dict[str, Any]) -> None:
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
                "agent_of": user.responsible and user.responsible.username,
                "grants": [describe(grant) for grant in user.grants.exclude(expires_at__lte=timezone.now())],
            }
            for user in User.objects.filter(is_active=True).order_by("username")
        ]
        self.write_list("users", users, as_json=options["json"])
