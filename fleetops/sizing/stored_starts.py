"""Reads the cold starts in a fleet's stored traffic, each with where it came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

import numpy as np

from fleetops.fleets.models import Fleet
from fleetops.sizing.hours import HOUR, Seconds
from fleetops.sizing.trace import Gauge

BATCH = 100


class Origin(StrEnum):
    IMPORTED = "imported"
    POLLED = "polled"
    # It was stored before the site told the two apart.
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Start:
    """Starts that ended in one step of their source are stored as one, with their mean."""

    at: datetime
    seconds: float
    origin: Origin


def stored_starts(fleet: Fleet, since: datetime | None = None) -> Iterator[Start]:
    """The latest first."""
    hours = fleet.hours.order_by("-started_at").values_list("started_at", "packed")
    if since:
        hours = hours.filter(started_at__gt=since - HOUR)
    batch = list(hours[:BATCH])
    while batch:
        for hour, packed in batch:
            yield from (
                each for each in _in_hour(fleet, hour, bytes(packed)) if not since or each.at >= since
            )
        batch = list(hours.filter(started_at__lt=batch[-1][0])[:BATCH])


def _in_hour(fleet: Fleet, hour: datetime, packed: bytes) -> Iterator[Start]:
    if not (starts := _by_second(packed)):
        return
    origins = dict[int, Origin]()
    for layer in fleet.layers.filter(started_at=hour).select_related("source").order_by("id"):
        origin = Origin.POLLED
        if layer.source:
            origin = Origin.IMPORTED if layer.source.imported_at else Origin.UNKNOWN
        origins |= dict.fromkeys(_by_second(bytes(layer.packed)), origin)
    for second, seconds in reversed(starts.items()):
        yield Start(hour + timedelta(seconds=second), seconds, origins.get(second, Origin.POLLED))


def _by_second(packed: bytes) -> dict[int, float]:
    if (series := Seconds.unpack(packed).series.get(Gauge.COLD_START)) is None:
        return {}
    # A file may have 0 in the rows in which no replica started.
    values = series.values.round(2)
    return {int(second): float(values[second]) for second in np.flatnonzero(values > 0)}
