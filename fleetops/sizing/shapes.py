"""Publishes each cycle's shape, once, when the cycle is over or as soon afterwards as the site runs."""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from django.db.models import Max

from fleetops.errors import try_each
from fleetops.fleets.models import DAY_S, Fleet
from fleetops.fleets.retention import CYCLES_KEPT
from fleetops.record import log
from fleetops.record.figures import Chart, Figure, Series, at_level
from fleetops.record.models import Kind
from fleetops.sizing import stored
from fleetops.sizing.activity import Activity, activity_of
from fleetops.sizing.advice.advising import within_percent
from fleetops.sizing.advice.curves import points
from fleetops.sizing.cycles import Cycle, cycle_at
from fleetops.sizing.measured import SLACK, known_until, spans_with_traffic
from fleetops.sizing.models import Prometheus, Shape
from fleetops.sizing.trace import Floats
from fleetops.times import rfc3339

POINTS, WEEKLY_POINTS, SHORTEST_POINT_S = 48, 56, 5
LEAST_COVERAGE = 0.01
# The plateau is the level that demand is at or above for this share of the cycle.
PLATEAU_SHARE = 0.25
DEMAND, COVERAGE, WITHIN = "Demand", "Time covered", "Requests within the target"
ROUGH = "The share within the target is rough: only mean queue times are known."
RELATIVE = "% of the first peak"


def publish_shapes(fleet: Fleet, now: datetime) -> None:
    def publish(cycle: Cycle) -> None:
        activity = activity_of(fleet, cycle.begins, cycle.ends, step_s(fleet.cycle_s))
        if activity.coverage >= LEAST_COVERAGE:
            _publish(fleet, cycle, activity)

    try_each(_unpublished(fleet, now), publish)


def step_s(cycle_s: float) -> float:
    wanted = POINTS if cycle_s % (7 * DAY_S) else WEEKLY_POINTS
    return cycle_s / min(wanted, cycle_s // SHORTEST_POINT_S)


def clock_times(fleet: Fleet, activity: Activity) -> list[str]:
    zone, step = ZoneInfo(fleet.time_zone), activity.edges_s[1]
    pattern = "%a %H:%M" if fleet.cycle_s > DAY_S else "%H:%M:%S" if step % 60 else "%H:%M"
    moments = (activity.trace.start + activity.edges_s[:-1]).round().tolist()
    return [f"{datetime.fromtimestamp(each, zone):{pattern}}" for each in moments]


def stated(cycle: Cycle) -> dict[str, str]:
    return {"from": rfc3339(cycle.begins), "until": rfc3339(cycle.ends)}


def _unpublished(fleet: Fleet, now: datetime) -> Iterator[Cycle]:
    """Those since the last shape, and among the latest of what was measured and of what was imported."""
    if (until := known_until(fleet, now)) is None:
        return
    length = timedelta(seconds=fleet.cycle_s)
    last = fleet.shapes.aggregate(last=Max("ended_at"))["last"]
    if last and not Prometheus.objects.filter(fleet=fleet).exists():
        # Earlier cycles were imported, and not missed. Years of them would flood the record.
        last = max(last, fleet.created_at)
    periods = [(min(last or until, until - CYCLES_KEPT * length), until)]
    if (imported := stored.extent(fleet)) and imported[1] < periods[0][0] + CYCLES_KEPT * length / 2:
        periods.insert(0, (imported[1] - CYCLES_KEPT * length, min(until, imported[1] + SLACK * length)))
    for since, until in periods:
        published = fleet.shapes.filter(ended_at__gt=since - length).order_by("began_at")
        done, reached = list(published.values_list("began_at", "ended_at")), since
        for begins, ends in _spans_between(fleet, since, until, done):
            while (at := max(reached, begins)) < ends and (cycle := cycle_at(fleet, at)).ends <= until:
                reached = cycle.ends
                if not any(began < cycle.ends and cycle.begins < ended for began, ended in done):
                    yield cycle


def _spans_between(
    fleet: Fleet, since: datetime, until: datetime, done: list[tuple[datetime, datetime]]
) -> Iterator[tuple[datetime, datetime]]:
    """This runs every few seconds, so it lists no traffic that has its shape."""
    for began, ended in (*done, (until, until)):
        if since < (end := min(began, until)) and cycle_at(fleet, since).ends <= end:
            yield from spans_with_traffic(fleet, since, end)
        since = max(since, ended)


def _publish(fleet: Fleet, cycle: Cycle, activity: Activity) -> None:
    peak_rate = float(np.nanmax(activity.arrivals.means))
    with log.appending():
        fleet.refresh_from_db()
        if fleet.shapes.filter(began_at__lt=cycle.ends, ended_at__gt=cycle.begins).exists():
            return
        first = fleet.shapes.filter(peak_rate__gt=0).order_by("entry_id").first()
        details, text = _distilled(fleet, activity, first, peak_rate)
        held = fleet.decisions.in_force(cycle.ends).filter(begins_at__lt=cycle.ends).first()
        details |= {"window": stated(cycle), "time_zone": fleet.time_zone, "cycle_s": fleet.cycle_s}
        details["cites"] = sorted({fleet.configuration_id, *([held.entry_id] if held else [])})
        entry = log.append(fleet.draft(Kind.SHAPE, details, text=text))
        fleet.shapes.create(began_at=cycle.begins, ended_at=cycle.ends, peak_rate=peak_rate, entry=entry)


def _distilled(
    fleet: Fleet, activity: Activity, first: Shape | None, peak_rate: float
) -> tuple[dict[str, Any], str]:
    source, times, ready = activity.source, clock_times(fleet, activity), activity.ready.means
    text = (
        "Demand is all the work that arrived, whether it was served, queued or refused. "
        "Its plateau is the level that it was at or above for a quarter of the time."
    )
    demand, unit = activity.demand_replicas, "replicas"
    if activity.service_s.mean is None and peak_rate:
        demand, unit = 100 * activity.arrivals.means / (first.peak_rate if first else peak_rate), RELATIVE
        whose = f"the cycle in entry {first.entry_id}" if first else "this cycle"
        text += f" How long requests take is not known, so it is in requests: 100% is the peak of {whose}."
    text += f" {ROUGH}" * activity.rough
    figures, charts = [], []

    def figure(name: str, value: float | None, unit: str) -> None:
        if value is not None and math.isfinite(value):
            figures.append(
                Figure(name, float(f"{value:.3g}") if value < 1000 else round(value), unit, source)
            )

    def chart(title: str, unit: str, **series: Floats) -> None:
        known = [Series(name, points(values)) for name, values in series.items() if np.isfinite(values).any()]
        if known:
            charts.append(Chart(title, unit, source, f"Time, {fleet.time_zone}", times, known))

    for name, share in (("Peak", 0), ("Plateau", PLATEAU_SHARE), ("Trough", 1)):
        figure(f"{name} of demand", float(np.nanquantile(demand, 1 - share)), unit)
    if unit == RELATIVE:
        chart(DEMAND, unit, Demand=demand)
        chart("Ready replicas", "replicas", Ready=ready)
    else:
        capacity = np.where(ready > 0, ready * activity.slots / 100, np.nan)
        # A draining replica's work is busy time with no ready time to match.
        utilization = np.minimum(100, activity.busy_slots.means / capacity)
        chart("Demand and replicas", unit, Demand=demand, Ready=ready)
        if np.isfinite(utilization).any():
            relative = activity.demand_slots / capacity
            chart("Utilization and demand", "% of capacity", Utilization=utilization, Demand=relative)
            ready_s = np.nan_to_num(activity.ready.amounts * (utilization >= 0))
            used = np.nan_to_num(utilization)
            figure("Mean utilization", float(ready_s @ used / ready_s.sum()), "% of capacity")
            figure("Peak utilization", float(used.max()), "% of capacity")
            figure("Idle", float(ready_s @ (1 - used / 100) / 3600), "replica-hours")
    chart("Traffic", "requests a minute", Requests=60 * activity.arrivals.means)
    if activity.within is not None:
        figures.append(Figure(WITHIN, within_percent(activity.within), "%", source))
        figure("Time with late requests", 100 * (activity.falling_behind.mean or 0), "%")
    if (queue_s := activity.queue_s.mean) is not None and (service_s := activity.service_s.mean):
        figure("Share of requests' time spent queueing", round(100 * queue_s / (queue_s + service_s), 2), "%")
    figure(COVERAGE, min(100, 100 * activity.coverage), "%")
    figure("Requests", activity.trace.total, "requests")
    return at_level(fleet.level, figures, charts), text
