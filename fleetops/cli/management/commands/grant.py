from argparse import ArgumentParser
from typing import Any

from django.utils import timezone

from fleetops.access.grants import grant
from fleetops.access.models import User
from fleetops.access.users import user_named
from fleetops.cli import arguments, base


class Command(base.SiteCommand):
    help = "Give a user a scope, on one fleet or all."
    example = "grant maria decide --fleet demo --expires 7d"

    def add_arguments(self, parser: ArgumentParser) -> None:
        arguments.add_grant(parser)
        parser.add_argument("--expires", type=arguments.duration, metavar="7d", help="default: never")
        base.add_actor(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        user = user_named(options["user"])
        expires_at = timezone.now() + options["expires"] if options["expires"] else None
        grant(actor, user, options["scope"], arguments.limiting_fleet_id(options), expires_at)
        until = f" until {expires_at:%Y-%m-%d %H:%M:%S} UTC" if expires_at else ""
        self.stdout.write(f"{user} holds '{options['scope']}' on {options['fleet'] or 'every fleet'}{until}.")
