from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import User
from fleetops.cli import arguments, base
from fleetops.fleets.catalogue import fleet_named
from fleetops.fleets.decisions import Proposal, decide


class Command(base.SiteCommand):
    help = "Log a decision on the public record, which resizes the fleet."
    example = "decide demo --fixed 3 --why 'Requests queued for 2 s at the noon peak.'"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("fleet", metavar="FLEET")
        arguments.add_decision(parser, required=True)
        base.add_actor(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        proposal = Proposal(options["fixed"], options["why"], options["cite"])
        self.stdout.write(arguments.describe(decide(actor, fleet_named(options["fleet"]), proposal)))
