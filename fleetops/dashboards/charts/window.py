"""Parses the time window that a URL asks for, and divides it into steps that the rollups can fill."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import urlencode

from django.utils import timezone

from fleetops import durations
from fleetops.errors import Refusal
from fleetops.fleets.metrics import retention, rollups
from fleetops.fleets.models import DAY_S
from fleetops.times import stamp

HOUR_S = 3600
RANGES = ("5m", "15m", "1h", "6h", "24h", "7d", "30d", "90d", "1y")
SHORTEST_S, LONGEST_S = 300, 366 * DAY_S
MAX_STEPS = 100
STEPS_S = (
    *(10, 20, 60, 120, 300, 600, 1200, 1800),
    *(hours * HOUR_S for hours in (1, 2, 3, 6, 12)),
    *(days * DAY_S for days in (1, 2, 4, 7)),
)
EARLIEST_YEAR = 2000


class BadWindow(Refusal):
    """The URL's `range` or `until` is invalid."""


@dataclass(frozen=True)
class Window:
    range: str
    span_s: float
    # None means now, and the page then refreshes.
    until: datetime | None
    step_s: int
    # The coarsest rollup that fills a step exactly.
    source_s: int
    # Unix times. Only the last step may be short, or reach into the future.
    edges: list[float]

    @classmethod
    def from_query(
        cls, query: Mapping[str, object], default: str = "1h", longest: str = "1y", max_steps: int = MAX_STEPS
    ) -> "Window":
        text, until = str(query.get("range") or default).strip(), _parse_until(str(query.get("until") or ""))
        try:
            span_s = durations.parse(text).total_seconds()
        except ValueError:
            span_s = 0
        longest_s = LONGEST_S if longest == "1y" else durations.parse(longest).total_seconds()
        if not SHORTEST_S <= span_s <= longest_s:
            raise BadWindow(f"`range` must be from 5m to {longest}, like 15m or 1h, not {text[:50]!r}.")
        end = (until or timezone.now()).timestamp()
        finest_s = retention.finest_kept_s(end - span_s)
        step_s = next(each for each in STEPS_S if each >= max(finest_s, span_s / max_steps))
        # Where the samples have expired, the window must end at a rollup's edge.
        grain_s = retention.finest_kept_s(end) or 1
        last = math.ceil(end / grain_s) * grain_s if until else (end // step_s + 1) * step_s
        edges = [*range(int((end - span_s) // step_s * step_s), int(last), step_s), last]
        source_s = max((each for each in rollups.STEPS_S if step_s % each == 0), default=rollups.SAMPLES)
        return cls(text, span_s, until, step_s, source_s, edges)

    @property
    def begins(self) -> datetime:
        return datetime.fromtimestamp(self.edges[0], UTC)

    @property
    def ends(self) -> datetime:
        return min(timezone.now(), datetime.fromtimestamp(self.edges[-1], UTC))

    @property
    def refresh_s(self) -> int | None:
        return None if self.until else 10 if self.span_s <= HOUR_S else 60

    @property
    def query(self) -> str:
        return self._query_ending_at(self.until.timestamp() if self.until else math.inf)

    @property
    def earlier(self) -> str:
        return self._query_ending_at((self.until or timezone.now()).timestamp() - self.span_s / 2)

    @property
    def later(self) -> str:
        return self._query_ending_at((self.until or timezone.now()).timestamp() + self.span_s / 2)

    def label(self, at: float) -> str:
        pattern = "%H:%M:%S" if self.step_s < 60 else "%H:%M" if self.span_s <= DAY_S else "%-d %b %H:%M"
        return f"{datetime.fromtimestamp(at, UTC):{'%-d %b %Y' if self.step_s >= DAY_S else pattern}}"

    def _query_ending_at(self, at: float) -> str:
        until = {"until": stamp(at)} if at < timezone.now().timestamp() else {}
        return urlencode({"range": self.range} | until)


def _parse_until(text: str) -> datetime | None:
    """Parses `until`. Returns None if it is empty or in the future."""
    if not text.strip():
        return None
    try:
        # In a URL that was typed by hand, the plus of an offset arrives as a space.
        time = datetime.fromisoformat(re.sub(r"(:\d\d) (\d\d:?\d\d)$", r"\1+\2", text.strip()))
        time = time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        time = None
    if time is None or time.year < EARLIEST_YEAR:
        raise BadWindow(
            f"`until` must be a time since {EARLIEST_YEAR}, like 2026-03-01T14:30Z, not {text[:50]!r}."
        )
    return time.replace(microsecond=0) if time < timezone.now() else None
