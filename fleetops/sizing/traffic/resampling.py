"""Resamples a trace into hours of seconds, the form in which traffic is stored."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from fleetops.sizing.traffic.hours import COUNTS, HOUR_S, LOT, Seconds, Series, sample_of
from fleetops.sizing.traffic.trace import Floats, Gauge, Trace

FOR_A_REQUEST = set(Gauge) - {Gauge.READY, Gauge.RUNNING, Gauge.QUEUED, Gauge.COLD_START}
# Times are rounded to this many decimals, or a tenth of a second would leave slivers in its neighbours.
DECIMALS = 6


def hours_of(trace: Trace) -> Iterator[tuple[int, Seconds]]:
    for hour in range(int(trace.start // HOUR_S) * HOUR_S, math.ceil(trace.start + trace.span_s), HOUR_S):
        if series := _series_in(trace, hour - trace.start):
            yield hour, Seconds(series, _sample_in(trace, hour) if COUNTS in series else {})


def _series_in(trace: Trace, since_s: float) -> dict[str, Series]:
    """Cuts the hour into pieces, each within one second and one step, and sums them by second."""
    first = max(0, math.floor(since_s / trace.step_s))
    last = min(len(trace.counts), math.ceil((since_s + HOUR_S) / trace.step_s))
    named = {COUNTS: trace.counts} | {gauge.value: values for gauge, values in trace.gauges.items()}
    named = {name: values for name, values in named.items() if not np.isnan(values[first:last]).all()}
    if not named:
        return {}
    edges = (np.arange(first, last + 1) * trace.step_s - since_s).round(DECIMALS)
    cuts = np.union1d(edges, np.arange(HOUR_S + 1))
    cuts = cuts[(cuts >= max(0, edges[0])) & (cuts <= min(HOUR_S, edges[-1]))]
    lengths_s, seconds = np.diff(cuts), cuts[:-1].astype(np.intp)
    places = np.searchsorted(edges, cuts[:-1], "right") - 1
    counts = trace.counts[first + places] * lengths_s / np.diff(edges)[places]
    series = {}
    for name, values in named.items():
        pieces = values[first + places]
        known = np.bincount(seconds, ~np.isnan(pieces), HOUR_S) > 0
        if name == Gauge.COLD_START:
            # It happened once, however long its step is. A 0 says that there was none.
            pieces = np.where((cuts[:-1] == edges[places]) & (pieces > 0), pieces, np.nan)
        if name == COUNTS:
            by_second = np.where(known, np.bincount(seconds, np.nan_to_num(counts), HOUR_S), np.nan)
        else:
            by_second = _means(Gauge(name), pieces, seconds, HOUR_S, lengths_s, counts)
        if known.any():
            series[name] = Series(by_second, (known * max(1, round(trace.step_s))).astype(np.uint32))
    return series


def _sample_in(trace: Trace, hour: int) -> dict[str, Floats]:
    since_s = hour - trace.start
    within = trace.requests.pick(
        slice(*np.searchsorted(trace.requests.arrived_s, [since_s, since_s + HOUR_S]))
    )
    columns = {name: column for name, column in vars(within).items() if not np.isnan(column).all()}
    if len(columns) < 2:
        return {}
    lots = np.random.default_rng([abs(hour), len(within)]).random(len(within), np.float32).astype(float)
    # Rounded down, so that in 32 bits each stays in its second.
    arrived_s = np.floor((within.arrived_s - since_s) * 1024) / 1024
    return sample_of(columns | {"arrived_s": arrived_s, LOT: lots})


def _means(
    gauge: Gauge, values: Floats, bins: NDArray[np.intp], length: int, lengths_s: Floats, counts: Floats
) -> Floats:
    known = ~np.isnan(values)
    weights = (lengths_s[known], np.nan_to_num(counts[known]))
    terms = [term for each in weights for term in (values[known] * each, each)]
    return mean_of(gauge, np.array([np.bincount(bins[known], each, length) for each in terms]))


def mean_of(gauge: Gauge, sums: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        by_time, by_requests = sums[::2] / sums[1::2]
    return np.asarray(np.where(np.isnan(by_requests) | (gauge not in FOR_A_REQUEST), by_time, by_requests))
