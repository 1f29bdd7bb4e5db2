"""Finds the cycles that are over, have traffic, and have no shape yet."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from django.db.models import Max, QuerySet

from fleetops.fleets.metrics.retention import CYCLES_KEPT
from fleetops.fleets.models import Fleet
from fleetops.sizing.cycles import Cycle, cycle_at
from fleetops.sizing.models import Prometheus, Shape
from fleetops.sizing.traffic import store
from fleetops.sizing.traffic.history import SLACK, known_until, spans_with_traffic


def unpublished_cycles(fleet: Fleet, now: datetime) -> Iterator[Cycle]:
    """Those since the last shape, and among the latest of what was measured and of what was imported."""
    if (until := known_until(fleet, now)) is None:
        return
    length = timedelta(seconds=fleet.cycle_s)
    last = fleet.shapes.filter(withdrawn=False).aggregate(last=Max("ended_at"))["last"]
    if last and not Prometheus.objects.filter(fleet=fleet).exists():
        # Earlier cycles were imported, and not missed. Years of them would flood the record.
        last = max(last, fleet.created_at)
    periods = [(min(last or until, until - CYCLES_KEPT * length), until)]
    if (imported := store.extent(fleet)) and imported[1] < periods[0][0] + CYCLES_KEPT * length / 2:
        periods.insert(0, (imported[1] - CYCLES_KEPT * length, min(until, imported[1] + SLACK * length)))
    for since, until in periods:
        published = fleet.shapes.filter(ended_at__gt=since - length).order_by("began_at")
        done, reached = _blocking(fleet, published), since
        for begins, ends in _spans_between(fleet, since, until, done):
            while (at := max(reached, begins)) < ends and (cycle := cycle_at(fleet, at)).ends <= until:
                reached = cycle.ends
                if not any(began < cycle.ends and cycle.begins < ended for began, ended in done):
                    yield cycle


def _blocking(fleet: Fleet, published: QuerySet[Shape]) -> list[tuple[datetime, datetime]]:
    """A withdrawn shape is revised when its traffic changes, unless the fleet's cycles have moved since."""
    return [
        (began, ended)
        for began, ended, withdrawn in published.values_list("began_at", "ended_at", "withdrawn")
        if not withdrawn or cycle_at(fleet, began) == Cycle(began, ended)
    ]


def _spans_between(
    fleet: Fleet, since: datetime, until: datetime, done: list[tuple[datetime, datetime]]
) -> Iterator[tuple[datetime, datetime]]:
    """This runs every few seconds, so it lists no traffic that has its shape."""
    for began, ended in (*done, (until, until)):
        if since < (end := min(began, until)) and cycle_at(fleet, since).ends <= end:
            yield from spans_with_traffic(fleet, since, end)
        since = max(since, ended)
