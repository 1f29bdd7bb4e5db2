"""`fleetops replica`: drains, restarts, ejects or returns one replica."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import User
from fleetops.cli import base
from fleetops.cli.flags import common
from fleetops.fleets import operations


class Command(base.SiteCommand):
    help = "Drain, restart or eject one replica. The fleet keeps the size that was decided."
    example = """
        replica drain 3f9a1c07b2de
        replica restart 3f9a1c07b2de
        replica eject 3f9a1c07b2de --for 15m
        replica return 3f9a1c07b2de
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        for action, effect in operations.EFFECTS.items():
            each = base.add_subcommand(actions, action, effect)
            each.add_argument("replica", metavar="ID", help="as `status` shows it")
            if action == operations.Action.EJECT:
                each.add_argument(
                    "--for", type=common.duration, metavar="15m", help="how long (default: 15m)"
                )

    def run(self, actor: User, options: dict[str, Any]) -> None:
        replica, action = operations.replica_named(actor, options["replica"]), options["action"]
        operations.operate(actor, replica, action, options.get("for"))
        self.stdout.write(f"{operations.effect(replica, action)} See `status`.")
