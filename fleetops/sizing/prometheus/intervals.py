"""Reads the next interval of a fleet's metrics from its Prometheus, by the engines' names or a `--query`."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np

from fleetops.sizing.decided import decided_at
from fleetops.sizing.models import Prometheus
from fleetops.sizing.prometheus import engines
from fleetops.sizing.prometheus.client import MAX_POINTS, PrometheusClient, PrometheusError
from fleetops.sizing.prometheus.readings import read_engines
from fleetops.sizing.prometheus.scrapes import MARGIN_S, SCRAPES_UNTIL_GONE, Grid, interval_of
from fleetops.sizing.traffic.stored_starts import Origin, stored_starts
from fleetops.sizing.traffic.trace import ADDITIVE, COUNTS, SHARES, Floats, Gauge, Trace

STEPS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300)
MAX_INTERVAL_S = 6 * 3600
# For one metric. An interval reads about thirty times as many in all.
SAMPLES_PER_INTERVAL = 20_000
# Each poll rereads this many polls' time, for samples that arrived late by remote write.
REREAD_POLLS = 5
STALE_AFTER_POLLS = 10
# Requests a second.
REQUESTS = "requests"
KINDS = (REQUESTS, *map(str, Gauge))
STORED_PRECISION_S = 0.01


@dataclass(frozen=True)
class PolledInterval:
    trace: Trace
    caught_up: bool
    # Why the end of the interval is left out, if the selector matched too much there.
    ambiguity: str = ""


def period_s(source: Prometheus) -> float:
    """Returns the time between polls, which is also the time that a scrape is given to arrive."""
    return min(60, source.fleet.cycle_s / 12)


def settled_until(source: Prometheus) -> datetime:
    """Returns the time before which polls reread nothing."""
    return source.polled_until - REREAD_POLLS * timedelta(seconds=period_s(source))


def stale_before(source: Prometheus, now: datetime) -> datetime:
    return now - STALE_AFTER_POLLS * timedelta(seconds=period_s(source))


def reads_engines(source: Prometheus) -> bool:
    # With a custom query for requests and no selector, any engine's series may be another fleet's.
    return bool(source.selector) or REQUESTS not in source.queries


def next_interval(server: PrometheusClient, source: Prometheus, now: float) -> PolledInterval | None:
    """Returns None if there is no whole step to read yet."""
    since, finest_s = source.polled_until.timestamp(), min(15, source.fleet.cycle_s / 240)
    span_s, running = float(min(MAX_INTERVAL_S, MAX_POINTS * _step_for(finest_s))), []
    reread_s = REREAD_POLLS * period_s(source) if now - since <= MARGIN_S else 0
    if reads_engines(source):
        if now - since > MARGIN_S:
            names = engines.spellings(*engines.RUNNING)
            samples = (f"count_over_time({name}{{{source.selector}}}[{span_s:.0f}s])" for name in names)
            counted = server.query(f"sum({' or '.join(samples)})", since + span_s)
            span_s = max(
                MARGIN_S, span_s * min(1, SAMPLES_PER_INTERVAL / (counted[0].values[0] if counted else 1))
            )
        window = since - reread_s - 2 * MARGIN_S, min(now, since + span_s + MARGIN_S)
        selected = engines.selection(engines.RUNNING, source.selector)
        running = engines.without_repeats(server.scraped(selected, *window))
    scrape_s = interval_of(running) if running else finest_s
    step_s = _step_for(max(finest_s, scrape_s))
    # A step is read only after the scrape that follows its end has arrived.
    horizon = now - max(period_s(source), SCRAPES_UNTIL_GONE * scrape_s)
    edges = step_s * np.arange((since - reread_s) // step_s, min(horizon, since + span_s) // step_s + 1)
    if len(edges) < 2 or edges[-1] <= since:
        return None
    series, ambiguity = dict[str, Floats](), ""
    for kind, query in source.queries.items():
        if kind == Gauge.COLD_START:
            values = starts_of(server, query, edges, partial(_last_start_s, source, edges[0]))
        else:
            values = values_of(server, kind, query, edges)
        series |= {COUNTS: values * step_s} if kind == REQUESTS else {kind: values}
    if running:
        grid, fleet = Grid(edges, scrape_s), source.fleet
        found = read_engines(server, source.selector, grid, running, partial(decided_at, fleet), series)
        series, ambiguity = found.series | series, found.ambiguity
    if Gauge.QUEUED in source.queries and Gauge.LOWER_BOUND not in source.queries:
        # This queue may be in front of the engines, which can have their own.
        stands = np.where(np.isnan(series[Gauge.QUEUED]), np.nan, series[Gauge.QUEUED] >= 1)
        series[Gauge.LOWER_BOUND] = np.fmax(stands, series.get(Gauge.LOWER_BOUND, np.nan))
    counts = series.pop(COUNTS, np.full(len(edges) - 1, np.nan))
    trace = Trace(
        float(edges[0]), step_s, counts, gauges={Gauge(name): each for name, each in series.items()}
    )
    return PolledInterval(trace, caught_up=since + span_s >= horizon, ambiguity=ambiguity)


def _last_start_s(source: Prometheus, before: float) -> float:
    earlier = stored_starts(source.fleet, until=datetime.fromtimestamp(before, UTC))
    return next((each.seconds for each in earlier if each.origin != Origin.IMPORTED), np.nan)


def _step_for(min_s: float) -> int:
    # Allow for jitter in the scrape interval.
    return next((each for each in STEPS_S if each >= 0.9 * min_s), STEPS_S[-1])


def values_of(server: PrometheusClient, kind: str, query: str, edges: Floats) -> Floats:
    """Returns the query's value at the end of each step, since a rate looks backwards."""
    return _at_edges(server, kind, query, edges)[1:]


def starts_of(
    server: PrometheusClient, query: str, edges: Floats, last_stored_s: Callable[[], float]
) -> Floats:
    """Returns each step's new cold start. The gauge keeps showing the last one, so only a change counts."""
    values = _at_edges(server, Gauge.COLD_START, query, edges)
    known = np.flatnonzero(values > 0)
    if len(known):
        before_s = last_stored_s() if known[0] else np.nan
        is_same = np.diff(values[known], prepend=np.nan) == 0
        is_same[0] = abs(values[known[0]] - before_s) <= STORED_PRECISION_S
        values[known[is_same]] = np.nan
    return np.where(values > 0, values, np.nan)[1:]


def _at_edges(server: PrometheusClient, kind: str, query: str, edges: Floats) -> Floats:
    step_s = edges[1] - edges[0]
    found = server.query_range(query, edges[0], edges[-1], step_s)
    totals, terms = np.zeros(len(edges)), np.zeros(len(edges))
    for each in found:
        indexes = np.rint((each.times - edges[0]) / step_s).astype(int).clip(0, len(edges) - 1)
        totals[indexes] += each.values
        terms[indexes] += 1
    if kind not in {REQUESTS, *ADDITIVE} and terms.max() > 1:
        raise PrometheusError(
            f"The query for {kind} gives several series, which cannot be added. Make it give one."
        )
    values = np.where((terms > 0) & (totals >= 0), totals, np.nan)
    if kind in SHARES and (values > 1.001).any():
        raise PrometheusError(f"The query for {kind} gives more than 1. It is a share, and not a percentage.")
    return values
