"""The user's hints on how to read ambiguous files."""

from dataclasses import dataclass
from enum import StrEnum

from fleetops.sizing.traffic.trace import Gauge


class TrafficKind(StrEnum):
    # One to a row.
    REQUESTS = "requests"
    COUNT = "count"
    RATE = "rate"
    PER_MINUTE = "per-minute"
    COUNTER = "counter"


Kind = TrafficKind | Gauge
KINDS: dict[str, Kind] = {kind.value: kind for kind in (*TrafficKind, *Gauge)}
UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}


@dataclass(frozen=True)
class Hints:
    # For times that have none.
    time_zone: str = "UTC"
    queue_target_s: float = 1
    # Pairs of a column and its kind. None stands for whichever column is ambiguous.
    means: tuple[tuple[str | None, Kind], ...] = ()
    # Each is LABEL=VALUE, or a part of a series' name. All must match.
    series: tuple[str, ...] = ()
    time_column: str | None = None
    # Keys of UNITS_S.
    time_unit: str | None = None
    duration_unit: str | None = None
    day_first: bool | None = None
    decimal: str | None = None
    # Whether a time in a series marks the end of its interval.
    time_ends: bool | None = None
