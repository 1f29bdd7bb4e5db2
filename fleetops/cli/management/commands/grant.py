from argparse import ArgumentParser
from typing import Any

from fleetops.access.grants import grant, holder_named
from fleetops.access.models import User
from fleetops.cli import base
from fleetops.cli.flags import common


class Command(base.SiteCommand):
    help = "Give a user or a group a scope, on one fleet or all."
    example = "grant maria decide --fleet demo --expires 7d"

    def add_arguments(self, parser: ArgumentParser) -> None:
        common.add_grant(parser)
        common.add_expiry(parser)
        base.add_actor(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        user, expires_at = holder_named(options["user"]), common.expiry_in(options)
        more = grant(actor, user, options["scope"], common.limiting_fleet_id(options), expires_at)
        until = f" until {expires_at:%Y-%m-%d %H:%M:%S} UTC" if expires_at else ""
        self.stdout.write(
            f"{user} holds '{options['scope']}' on {options['fleet'] or 'every fleet'}{until}.{more}"
        )
