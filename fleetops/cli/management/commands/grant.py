"""`fleetops grant` gives a user or a group a scope."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.grants import grant, grantee_named
from fleetops.access.models import User
from fleetops.cli import base
from fleetops.cli.flags import common


class Command(base.SiteCommand):
    help = "Give a user or a group a scope (a permission), on one fleet or on all."
    example = "grant maria decide --fleet demo --expires 7d"

    def add_arguments(self, parser: ArgumentParser) -> None:
        common.add_grant(parser)
        common.add_expiry(parser)
        base.add_actor(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        user, expires_at = grantee_named(options["user"]), common.expiry_from(options)
        note = grant(actor, user, options["scope"], common.limiting_fleet_id(options), expires_at)
        until = f" until {expires_at:%Y-%m-%d %H:%M:%S} UTC" if expires_at else ""
        where = options["fleet"] or "every fleet"
        self.stdout.write(f"{user} has '{options['scope']}' on {where}{until}.{note}")
