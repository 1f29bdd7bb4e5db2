"""The keys that a fleet's servers demand. They are no part of its configuration, which is published."""

import re
from collections.abc import Sequence

from fleetops.access.models import User
from fleetops.access.permissions import ADMINISTER, require
from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet

MAX_KEY_LENGTH = 8192


def keys_by_url(fleet: Fleet, keys: Sequence[str]) -> dict[str, str]:
    """One key for all of the fleet's servers, or one for each, in their order."""
    if not keys:
        return {}
    if not fleet.urls:
        raise Refusal("An upstream key is for servers given with --url. A launched replica is given its own.")
    if len(keys) not in (1, len(fleet.urls)):
        raise Refusal(
            f"There are {len(keys)} keys for {len(fleet.urls)} URLs. Give one for all, or one for each."
        )
    stripped = [key.strip() for key in keys]
    # It goes into a header. The message must not repeat it.
    if not all(re.fullmatch(f"[!-~]{{1,{MAX_KEY_LENGTH}}}", key) for key in stripped):
        raise Refusal(
            "An upstream key's file must hold the key alone: "
            f"one word, of up to {MAX_KEY_LENGTH:,} ASCII characters."
        )
    return dict(zip(fleet.urls, stripped * len(fleet.urls), strict=False))


def set_upstream_keys(actor: User, fleet: Fleet, keys: Sequence[str]) -> None:
    require(actor, ADMINISTER)
    Fleet.objects.filter(id=fleet.id).update(upstream_keys=keys_by_url(fleet, keys))
