"""`fleetops revoke` takes a scope from a user or a group."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.grants import grantee_named, revoke
from fleetops.access.models import User
from fleetops.cli import base
from fleetops.cli.flags import common


class Command(base.SiteCommand):
    help = "Take a scope (a permission) away from a user or a group. Their API keys lose it too."
    example = "revoke maria decide --fleet demo"

    def add_arguments(self, parser: ArgumentParser) -> None:
        common.add_grant(parser)
        base.add_actor(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        user = grantee_named(options["user"])
        revoke(actor, user, options["scope"], common.limiting_fleet_id(options))
        self.stdout.write(f"{user} no longer has '{options['scope']}' on {options['fleet'] or 'any fleet'}.")
