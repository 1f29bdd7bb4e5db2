"""Groups a fleet's configurations into setups: those that start the same replica, and share cold starts."""

from collections.abc import Mapping
from typing import Any

from fleetops.fleets.backends.registry import BACKENDS
from fleetops.fleets.configuration import ROLLBACK
from fleetops.fleets.models import Fleet
from fleetops.record.models import Body, Entry, Kind

Stated = Mapping[str, Any]
# All that the record knows of a replica that the site does not launch.
DESCRIBED_FIELDS = ("engine", "task", "gpus", "model", "revision", "device")


def setups_of(configurations: Mapping[int, Stated]) -> dict[int, int]:
    """Maps each configuration's entry number to the first one of its setup. An empty body is unknown."""
    setups, latest, current = dict[int, int](), dict[int, Stated](), 0
    for seq, body in sorted(configurations.items()):
        if body and ROLLBACK in body["changed"]:
            alike = (each for each, was in latest.items() if each != current and not _contradicts(was, body))
            current = max(alike, default=seq)
        elif not (body and latest.get(current)) or _changes_replica(latest[current], body):
            current = seq
        setups[seq] = current
        if body:
            latest[current] = body
    return setups


def configurations_of(fleet: Fleet) -> list[Entry]:
    """The fleet's configuration entries, oldest first."""
    rows = Body.objects.filter(fleet_id=fleet.id, kind=Kind.CONFIGURATION).select_related("entry")
    return [each.entry for each in rows.order_by("entry_id")]


def _changes_replica(before: Stated, after: Stated) -> bool:
    if fields := BACKENDS[after["engine"]].setup_fields:
        return before["engine"] != after["engine"] or not {"engine", *fields}.isdisjoint(after["changed"])
    return _contradicts(before, after)


def _contradicts(before: Stated, after: Stated) -> bool:
    """Stating something that was unknown before is no contradiction."""
    return any(before.get(name) not in (None, after.get(name)) for name in DESCRIBED_FIELDS)
