"""`fleetops correct` logs a correction of an entry."""

from fleetops.cli.flags.notes import ResponseCommand
from fleetops.record.models import Kind


class Command(ResponseCommand):
    help = "Log a correction of an entry. The original stays, and links to it. No fleet is resized."
    example = "correct 5 --text 'The peak was at 14:00, not at noon.'"
    kind = Kind.CORRECTION
