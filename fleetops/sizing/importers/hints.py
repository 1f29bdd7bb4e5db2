"""What a column can mean, and the user's answers to what a file does not settle."""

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


class Detail(StrEnum):
    CACHED = "cached-tokens"
    CACHE_WRITTEN = "cache-written-tokens"
    PREFILL = "prefill-time"
    DECODE = "decode-time"
    LABEL = "label"
    IGNORE = "ignore"


class Moment(StrEnum):
    """What a column of times marks. The first that a file has is taken for the arrival."""

    ARRIVED = "arrived-at"
    CREATED = "created-at"
    QUEUED = "queued-at"
    STARTED = "started-at"
    TIME = "time"
    PERIOD = "period"
    UNNAMED = "unnamed"
    SCHEDULED = "scheduled-at"
    FIRST_TOKEN = "first-token-at"
    ENDED = "ended-at"


Kind = TrafficKind | Gauge | Detail | Moment
LATER_MOMENTS = (Moment.QUEUED, Moment.SCHEDULED, Moment.FIRST_TOKEN, Moment.ENDED)
KINDS: dict[str, Kind] = {kind.value: kind for kind in (*TrafficKind, *Gauge, *Detail, *LATER_MOMENTS)}
TOKENS = {Gauge.PROMPT_TOKENS, Gauge.OUTPUT_TOKENS}
DURATIONS: set[Kind] = {Gauge.QUEUE_TIME, Gauge.SERVICE_TIME, Gauge.TTFT, Gauge.ITL, Gauge.LATENCY}
DURATIONS |= {Detail.PREFILL, Detail.DECODE}
UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}


@dataclass(frozen=True)
class Hints:
    # For times that have none.
    time_zone: str = "UTC"
    queue_target_s: float = 1
    # Pairs of a column and its kind. None stands for whichever column is ambiguous.
    means: tuple[tuple[str | None, Kind], ...] = ()
    # Each is LABEL=VALUE, or a part of a series' name. Values of one label are alternatives.
    series: tuple[str, ...] = ()
    time_column: str | None = None
    # Units are keys of UNITS_S. A duration's is paired with its column, or with None for all that have none.
    time_unit: str | None = None
    duration_units: tuple[tuple[str | None, str], ...] = ()
    day_first: bool | None = None
    decimal: str | None = None
    # Whether a time marks the end of its interval or request.
    time_ends: bool | None = None
    # Whether tokens beside a count are the interval's total, and not its mean.
    token_totals: bool | None = None
    sheet: str | None = None

    @property
    def rows_are_requests(self) -> bool:
        return any(kind is TrafficKind.REQUESTS for _, kind in self.means)
