from fleetops.cli.flags.notes import ResponseCommand
from fleetops.record.models import Kind


class Command(ResponseCommand):
    help = "Correct an entry. It stays as it was written, and points to the correction. No size changes."
    example = "correct 5 --text 'The peak was at 14:00, not at noon.'"
    kind = Kind.CORRECTION
