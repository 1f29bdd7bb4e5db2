"""`fleetops lesson` publishes a lesson about a fleet."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import User
from fleetops.cli import base
from fleetops.cli.flags.notes import add_note, note_from
from fleetops.fleets.entries.notes import write_lesson
from fleetops.fleets.lifecycle import fleet_named


class Command(base.SiteCommand):
    help = "Publish what you learned about a fleet."
    example = "lesson demo --title 'Mondays peak at nine' --text-file lesson.md --measured 7d"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("fleet", metavar="FLEET")
        parser.add_argument("--title", required=True)
        add_note(parser, measured=True)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        self.write_entry(write_lesson(actor, fleet_named(options["fleet"]), note_from(options)))
