"""Which of a fleet's configurations start the same replica, and so share their cold starts."""

from collections.abc import Mapping
from typing import Any

from fleetops.fleets.configuration import UNDOING
from fleetops.fleets.models import Fleet
from fleetops.record.models import Body, Entry, Kind

Stated = Mapping[str, Any]
# By engine. For the two that the site launches, these are what `Recipe.setup` covers.
LAUNCHED_FIELDS = {
    "built-in": {"engine", "task", "gpus", "model", "revision", "trust_remote_code"},
    "command": {"engine", "task", "gpus", "command"},
}
DESCRIBED_FIELDS = ("engine", "task", "gpus", "model", "revision", "device")


def setups_of(configurations: Mapping[int, Stated]) -> dict[int, int]:
    """For each configuration's entry, the first with the same replica. A body that is empty is unknown."""
    setups, latest, current = dict[int, int](), dict[int, Stated](), 0
    for seq, body in sorted(configurations.items()):
        if body and UNDOING in body["changed"]:
            alike = (each for each, was in latest.items() if each != current and not _contradicts(was, body))
            current = max(alike, default=seq)
        elif not (body and latest.get(current)) or _changes_replica(latest[current], body):
            current = seq
        setups[seq] = current
        if body:
            latest[current] = body
    return setups


def configurations_of(fleet: Fleet) -> list[Entry]:
    """Oldest first."""
    rows = Body.objects.filter(fleet_id=fleet.id, kind=Kind.CONFIGURATION).select_related("entry")
    return [each.entry for each in rows.order_by("entry_id")]


def _changes_replica(before: Stated, after: Stated) -> bool:
    if fields := LAUNCHED_FIELDS.get(after["engine"]):
        return bool(fields.intersection(after["changed"])) or before["engine"] != after["engine"]
    return _contradicts(before, after)


def _contradicts(before: Stated, after: Stated) -> bool:
    """Naming what was not stated before changes nothing."""
    return any(before.get(name) not in (None, after.get(name)) for name in DESCRIBED_FIELDS)
