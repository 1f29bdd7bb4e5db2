from typing import Any

from django.contrib.auth.management.commands import changepassword

from fleetops.access.users import any_user_named, note_new_password
from fleetops.cli import base
from fleetops.errors import Refusal


class Command(base.Command, changepassword.Command):
    help = "Set a user's password, also a lost one, and lift a lockout."
    example = "changepassword maria"

    def handle(self, *args: Any, **options: Any) -> Any:
        base.require_site()
        if not options["username"]:
            raise Refusal("Say whose password to set: changepassword NAME")
        user = any_user_named(options["username"])
        said = super().handle(*args, **options)
        note_new_password(None, user)
        return said
