import re

from django.http import HttpRequest

from fleetops.access.keys import live_key, note_use
from fleetops.access.models import ApiKey
from fleetops.access.permissions import Unidentified
from serving.router.auth import NO_SUCH_KEY, key_digest


def key_sent(request: HttpRequest) -> ApiKey | None:
    """One that is sent and is no good is refused, and never read as none."""
    if not (
        bearer := re.fullmatch(r"bearer\s+(.*)", request.headers.get("Authorization", ""), re.IGNORECASE)
    ):
        return None
    if (key := live_key(key_digest(bearer[1].strip()))) is None:
        raise Unidentified(NO_SUCH_KEY)
    note_use([key.id])
    return key
