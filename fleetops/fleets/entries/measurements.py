"""Summarizes a fleet's measured utilization and traffic, to attach to an entry."""

from collections.abc import Sequence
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
# A rollup that straddles two points goes to the first, so each point needs several to be accurate.
ROLLUPS_PER_POINT = 8
SHORTEST = timedelta(minutes=5)


def summarize_measurements(fleet: Fleet, span: timedelta, until: datetime | None = None) -> dict[str, Any]:
    """Returns the `figures`, `charts` and `window` of an entry's body, as the fleet's level allows."""
    if not SHORTEST <= span <= KEPT_FOR:
        raise Refusal(f"Measurements can cover from {SHORTEST.seconds // 60}m to {KEPT_FOR.days}d.")
    now = timezone.now()
    end = min(now, max(now - KEPT_FOR, until or now)).replace(microsecond=0)
    # Where the samples have expired, the period must end at a rollup's edge.
    end -= timedelta(seconds=end.timestamp() % (finest_kept_s(end.timestamp()) or 1))
    start, step = end - span, span / POINTS
    edges = [start.timestamp() + index * step.total_seconds() for index in range(POINTS + 1)]
    coarsest_s = max(step.total_seconds() / ROLLUPS_PER_POINT, finest_kept_s(edges[0]))
    total = rollups.sum_of(points := rollups.totals_by_step(fleet.id, edges, coarsest_s))
    utilization = [_rounded(each.utilization_percent) for each in points]
    known = [value for value in utilization if value is not None]
    if not known:
        raise Refusal(
            f"No replica of {fleet} was measured in that time. Choose a longer time, or attach nothing."
        )
    coverage = _rounded(min(100, 100 * total.heard_s / span.total_seconds()))
    figures = [
        Figure("Mean utilization", _rounded(total.utilization_percent) or 0, "% of capacity", "measured"),
        Figure("Peak utilization", max(known), "% of capacity", "measured"),
        Figure("Time covered", coverage or 0, "%", "measured"),
        Figure("Requests", total.requests, "requests", "measured"),
    ]
    pattern = "%d %b %H:%M" if span > timedelta(days=1) else "%H:%M" if step.seconds >= 60 else "%H:%M:%S"
    times = [f"{start + index * step:{pattern}}" for index in range(POINTS)]

    def chart(title: str, unit: str, values: Sequence[float | None]) -> Chart:
        return Chart(title, unit, "measured", "Time, UTC", times, [Series(title, values)])

    rates = [each.rate(each.requests, 60) for each in points]
    charts = [
        chart("Utilization", "% of capacity", utilization),
        chart("Traffic", "requests a minute", [rate and round(rate, 2) for rate in rates]),
    ]
    window = {"from": rfc3339(start), "until": rfc3339(end)}
    return {"window": window, **at_level(fleet.level, figures, charts)}


def _rounded(percent: float | None) -> float | None:
    return None if percent is None else float(f"{percent:.3g}")
