"""`fleetops reply` logs a reply to an entry."""

from fleetops.cli.flags.notes import ResponseCommand
from fleetops.record.models import Kind


class Command(ResponseCommand):
    help = "Reply to an entry."
    example = "reply 5 --text 'Does this hold on weekends too?'"
    kind = Kind.REPLY
