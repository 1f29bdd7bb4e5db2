"""`fleetops outcome` logs a person's verdict on a decision."""

from argparse import ArgumentParser

from fleetops.cli.flags.notes import ResponseCommand
from fleetops.fleets.entries.notes import Verdict
from fleetops.record.models import Kind


class Command(ResponseCommand):
    help = "Give your own verdict on a decision. Pages show it beside the site's measured verdict."
    example = "outcome 5 --verdict right --measured 24h --text 'Nothing queued at the peak.'"
    kind = Kind.OUTCOME

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--verdict", required=True, choices=Verdict.values)
        super().add_arguments(parser)
