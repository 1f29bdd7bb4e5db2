"""Reads the cold starts in a fleet's imported and polled traffic, each with its origin."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

import numpy as np

from fleetops.fleets.models import Fleet
from fleetops.sizing.models import Import
from fleetops.sizing.traffic.changes import TrafficEdit
from fleetops.sizing.traffic.hours import Seconds
from fleetops.sizing.traffic.trace import Gauge

BATCH = 100
# The key in `Fleet.published_starts` that records how far they have been compared with the record.
PROGRESS_KEY = "stored"


class Origin(StrEnum):
    IMPORTED = "imported"
    POLLED = "polled"
    # Stored by version 0.1.0, which did not tell the two apart.
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class StoredStart:
    """One cold start, or the mean of several that ended in the same step of their source."""

    at: datetime
    seconds: float
    origin: Origin
    # When it was imported, or else when it ended.
    known_since: datetime


def stored_starts(
    fleet: Fleet, since: datetime | None = None, until: datetime | None = None
) -> Iterator[StoredStart]:
    """Yields the cold starts in a period, latest first."""
    hours = fleet.traffic.imported(since, until).reverse().values_list("started_at", "packed")
    batch = list(hours[:BATCH])
    while batch:
        for hour, packed in batch:
            for start in _in_hour(fleet, hour, bytes(packed)):
                if (not since or start.at >= since) and (not until or start.at < until):
                    yield start
        batch = list(hours.filter(started_at__lt=batch[-1][0])[:BATCH])


def changes_starts(fleet: Fleet, edit: TrafficEdit) -> bool:
    for hour, after in edit.hours.items():
        before = fleet.traffic.imported().filter(started_at=hour).values_list("packed", flat=True).first()
        if (_by_second(bytes(before)) if before else {}) != (_by_second(after) if after else {}):
            return True
    return False


def _in_hour(fleet: Fleet, hour: datetime, packed: bytes) -> Iterator[StoredStart]:
    if not (starts := _by_second(packed)):
        return
    sources = dict[int, Import | None]()
    for layer in fleet.layers.filter(started_at=hour).select_related("source").order_by("id"):
        sources |= dict.fromkeys(_by_second(bytes(layer.packed)), layer.source)
    for second, seconds in reversed(starts.items()):
        at = hour + timedelta(seconds=second)
        if (source := sources.get(second)) is None:
            yield StoredStart(at, seconds, Origin.POLLED, at)
        elif source.imported_at:
            yield StoredStart(at, seconds, Origin.IMPORTED, source.imported_at)
        else:
            yield StoredStart(at, seconds, Origin.UNKNOWN, at)


def _by_second(packed: bytes) -> dict[int, float]:
    if (series := Seconds.unpack(packed).series.get(Gauge.COLD_START)) is None:
        return {}
    # A file may have 0 in the rows in which no replica started.
    values = series.values.round(2)
    return {int(second): float(values[second]) for second in np.flatnonzero(values > 0)}
