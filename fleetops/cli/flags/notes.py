"""The flags and the base class of `lesson`, `reply`, `correct` and `outcome`."""

from argparse import ArgumentParser
from typing import Any

from fleetops.access.models import User
from fleetops.cli import base
from fleetops.cli.flags import common
from fleetops.fleets.entries import notes
from fleetops.record.models import Kind


def add_note(parser: ArgumentParser, *, measured: bool) -> None:
    common.add_text(parser, "text", "the entry's text, in Markdown", required=True)
    common.add_cites(parser)
    if measured:
        help = "attach the fleet's measured utilization for this much of the past"
        parser.add_argument("--measured", type=common.duration, metavar="24h", help=help)
    base.add_actor(parser)


def note_from(options: dict[str, Any]) -> notes.Note:
    title, verdict = options.get("title", ""), options.get("verdict", "")
    return notes.Note(options["text"], options["cite"], title, verdict, options.get("measured"))


class ResponseCommand(base.SiteCommand):
    """A command that writes an entry about another entry."""

    kind: Kind

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("entry", type=int, metavar="N", help="the entry's number")
        add_note(parser, measured=self.kind == Kind.OUTCOME)

    def run(self, actor: User, options: dict[str, Any]) -> None:
        self.write_entry(notes.respond(actor, self.kind, options["entry"], note_from(options)))
