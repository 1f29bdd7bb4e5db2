"""`fleetops changepassword` sets a user's password."""

from getpass import getpass
from typing import Any

from django.contrib.auth.management.commands import changepassword

from fleetops.access.users import any_user_named, set_password
from fleetops.cli import base
from fleetops.errors import Refusal

TRIES = 3


class Command(base.Command, changepassword.Command):
    help = "Set a user's password without asking for the old one, and end any login lockout."
    example = "changepassword maria"

    def handle(self, *args: Any, **options: Any) -> str:
        # Django's version saves every field, which would undo a change made while it waits for input.
        base.require_site()
        if not options["username"]:
            raise Refusal("Name the user: changepassword NAME")
        user = any_user_named(options["username"])
        for _ in range(TRIES):
            try:
                if (password := getpass(f"New password for {user}: ")) != getpass("Password (again): "):
                    raise Refusal("The two passwords differ.")
                set_password(None, user, password)
            except Refusal as refusal:
                self.stderr.write(str(refusal))
            else:
                return f"Set the password of {user}."
        raise Refusal(f"The password of {user} is unchanged, after {TRIES} tries.")
