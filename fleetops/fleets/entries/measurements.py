"""A stretch of a fleet's samples, distilled for an entry."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.fleets.metrics import rollups
from fleetops.fleets.metrics.retention import KEPT_FOR, finest_kept_s
from fleetops.fleets.models import Fleet
from fleetops.record.figures import Chart, Figure, Series, at_level
from fleetops.times import rfc3339

POINTS = 48
# A rollup that straddles two points goes to the first, so each point has several.
ROLLUPS_A_POINT = 8
SHORTEST = timedelta(minutes=5)


@dataclass
class Bucket:
    seen_s: float = 0
    busy_slot_s: float = 0
    ready_slot_s: float = 0
    requests: int = 0

    @property
    def utilization(self) -> float | None:
        return _percent(self.busy_slot_s, self.ready_slot_s)

    @property
    def requests_a_minute(self) -> float | None:
        return round(60 * self.requests / self.seen_s, 2) if self.seen_s else None


def measured(fleet: Fleet, span: timedelta, until: datetime | None = None) -> dict[str, Any]:
    """The `figures`, `charts` and `window` of a body, at the fleet's level."""
    if not SHORTEST <= span <= KEPT_FOR:
        raise Refusal(f"Measurements can cover from {SHORTEST.seconds // 60}m to {KEPT_FOR.days}d.")
    now = timezone.now()
    end = min(now, max(now - KEPT_FOR, until or now)).replace(microsecond=0)
    # Where only rollups are left, it ends with a whole one.
    end -= timedelta(seconds=end.timestamp() % (finest_kept_s(end.timestamp()) or 1))
    start, step = end - span, span / POINTS
    buckets = _buckets(fleet, start, step)
    utilization = [bucket.utilization for bucket in buckets]
    known = [value for value in utilization if value is not None]
    if not known:
        raise Refusal(
            f"No replica of {fleet} was measured in that time. Choose a longer one, or attach nothing."
        )
    mean = _percent(sum(each.busy_slot_s for each in buckets), sum(each.ready_slot_s for each in buckets))
    coverage = _percent(sum(each.seen_s for each in buckets), span.total_seconds())
    figures = [
        Figure("Mean utilization", mean or 0, "% of capacity", "measured"),
        Figure("Peak utilization", max(known), "% of capacity", "measured"),
        Figure("Time covered", coverage or 0, "%", "measured"),
        Figure("Requests", sum(each.requests for each in buckets), "requests", "measured"),
    ]
    pattern = "%d %b %H:%M" if span > timedelta(days=1) else "%H:%M" if step.seconds >= 60 else "%H:%M:%S"
    times = [f"{start + index * step:{pattern}}" for index in range(POINTS)]

    def chart(title: str, unit: str, values: Sequence[float | None]) -> Chart:
        return Chart(title, unit, "measured", "Time, UTC", times, [Series(title, values)])

    charts = [
        chart("Utilization", "% of capacity", utilization),
        chart("Traffic", "requests a minute", [bucket.requests_a_minute for bucket in buckets]),
    ]
    window = {"from": rfc3339(start), "until": rfc3339(end)}
    return {"window": window, **at_level(fleet.level, figures, charts)}


def _buckets(fleet: Fleet, start: datetime, step: timedelta) -> list[Bucket]:
    since, step_s = start.timestamp(), step.total_seconds()
    coarsest_s = max(step_s / ROLLUPS_A_POINT, finest_kept_s(since))
    totals = rollups.timeline(fleet.id, [since + at * step_s for at in range(POINTS + 1)], coarsest_s)
    return [Bucket(each.heard_s, each.busy_slot_s, each.heard_slot_s, each.requests) for each in totals]


def _percent(part: float, whole: float) -> float | None:
    return float(f"{min(100, 100 * part / whole):.3g}") if whole else None
