"""Builds the charts of an observed fleet. Its imported traffic has means, and no histograms."""

from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from fleetops.dashboards.charts.decisions import DecidedSeries
from fleetops.dashboards.charts.panels import Line, Panel
from fleetops.dashboards.charts.window import Window
from fleetops.fleets.models import DAY_S, Fleet
from fleetops.sizing.traffic import store
from fleetops.sizing.traffic.hours import PER_REQUEST
from fleetops.sizing.traffic.trace import Floats, Gauge

ARRIVALS = "arrivals"


def observed_panels(fleet: Fleet, window: Window, decided: DecidedSeries) -> list[Panel]:
    sums = _sums(fleet, window)

    def line(name: str, series: str, scale: float = 1, *, per_second: bool = False) -> Line:
        amounts, weights = sums[series]
        if per_second:
            weights = sums[ARRIVALS][1] * (weights > 0)
        pairs = zip([*amounts, amounts.sum()], [*weights, weights.sum()], strict=True)
        *values, overall = (
            float(scale * amount / weight) if weight > 1e-6 else None for amount, weight in pairs
        )
        return Line(name, values, overall)

    tokens = {"prompt": Gauge.PROMPT_TOKENS, "completion": Gauge.OUTPUT_TOKENS}
    token_rates = [line(name, gauge, per_second=True) for name, gauge in tokens.items()]
    panels = [
        Panel("requests", "Requests", "requests a minute", [line("requests", ARRIVALS, 60)]),
        Panel("queue-time", "Queue time", "s", [line("mean", Gauge.QUEUE_TIME)], decided.target),
        Panel("replicas", "Replicas", "replicas", [line("ready", Gauge.READY)], decided.size),
        Panel("demand", "Demand", "slots", [line("in flight", Gauge.RUNNING), line("queued", Gauge.QUEUED)]),
        Panel("latency", "Latency", "s", [line("mean", Gauge.LATENCY)]),
        Panel("tokens", "Tokens", "tokens a second", token_rates),
    ]
    return [replace(each, source="imported") for each in panels]


def _sums(fleet: Fleet, window: Window) -> defaultdict[str, Floats]:
    """Returns two rows for each series: each step's weighted sum, and its weight in seconds or requests."""
    edges = np.array(window.edges)
    sums = defaultdict[str, Floats](lambda: np.zeros((2, len(edges) - 1)))
    if (extent := store.extent(fleet)) is None:
        return sums
    first, last = int(max(edges[0], extent[0].timestamp())), int(min(edges[-1], extent[1].timestamp()))
    # A day at a time, since a year of seconds would not fit in memory.
    for since in range(first, last, DAY_S):
        trace = store.load(
            fleet, *(datetime.fromtimestamp(at, UTC) for at in (since, min(last, since + DAY_S)))
        )
        times = since + np.arange(len(trace.counts) + 1) * trace.step_s
        for name, values in [(ARRIVALS, trace.counts / trace.step_s), *trace.gauges.items()]:
            weights = np.nan_to_num(
                ~np.isnan(values) * (trace.counts if name in PER_REQUEST else trace.step_s)
            )
            for row, amounts in enumerate((np.nan_to_num(values) * weights, weights)):
                sums[name][row] += np.diff(np.interp(edges, times, np.append(0, np.cumsum(amounts))))
    return sums
