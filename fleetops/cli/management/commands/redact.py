"""`fleetops redact` deletes an entry's body."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import User
from fleetops.cli import base
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.record import log


class Command(base.SiteCommand):
    help = "Permanently delete an entry's body. Its signed envelope stays, and so does a decision's size."
    example = "redact 5 --why 'It named a customer.'"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("entry", type=int, metavar="N", help="the entry's number")
        parser.add_argument("--why", metavar="TEXT", required=True, help="the reason; it is always public")
        base.add_actor(parser)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        with log.appending():
            entry = log.append(draft_redaction(actor, options["entry"], options["why"]))
        self.write_entry(entry)
        self.stdout.write("An export keeps the text until you export to it again.")
