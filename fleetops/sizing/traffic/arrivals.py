"""Single arrivals from a trace: its own where it has them all, and otherwise random ones within each step."""

import math

import numpy as np
from numpy.typing import NDArray

from fleetops.sizing.traffic.trace import Floats, Trace, moving_mean

# More traffic comes from more callers, who follow the trend and not each chance cluster.
TREND_S = 60
# A made-up arrival is like one of this many known requests around its time, so the mix follows the day.
NEIGHBOURS = 400


def arrival_times(
    trace: Trace, since_s: float, until_s: float, *, scale: float = 1.0, seed: int = 0
) -> tuple[Floats, NDArray[np.intp]]:
    """Times from the trace's start, and for each the row of its requests that it is like, or -1."""
    rng = np.random.default_rng([seed, round(since_s * 1000)])
    first = min(int(since_s // trace.step_s), len(trace.counts))
    last = max(first, min(math.ceil(until_s / trace.step_s), len(trace.counts)))
    edges = np.clip(np.arange(first, last + 1) * trace.step_s, since_s, until_s)
    shares = np.clip(np.diff(edges) / trace.step_s, 0, 1)
    known = trace.requests.arrived_s
    if trace.complete:
        real = np.arange(*np.searchsorted(known, [since_s, until_s]))
        real, counts = real[rng.random(len(real)) < scale], np.zeros(len(shares), np.int64)
    else:
        whole = np.floor(np.nan_to_num(trace.counts[first:last]) + rng.random(len(shares)))
        real, counts = np.empty(0, np.intp), rng.binomial(whole.astype(np.int64), shares * min(1, scale))
    if scale > 1:
        counts += rng.poisson((scale - 1) * shares * trend(trace, first, last))
    synthetic = np.repeat(edges[:-1], counts) + rng.random(counts.sum()) * np.repeat(np.diff(edges), counts)
    neighbours = min(NEIGHBOURS, len(known))
    lowest = np.clip(np.searchsorted(known, synthetic) - neighbours // 2, 0, len(known) - neighbours)
    templates = (
        lowest + rng.integers(neighbours, size=len(synthetic)) if neighbours else np.full(len(synthetic), -1)
    )
    times = np.concatenate([known[real], synthetic])
    order = np.argsort(times, kind="stable")
    return times[order], np.concatenate([real, templates])[order]


def trend(trace: Trace, first: int, last: int) -> Floats:
    """The counts of those steps, averaged over a minute where they are finer. A gap has none."""
    reach = int(TREND_S / 2 // trace.step_s)
    start = max(0, first - reach)
    counts = trace.counts[start : last + reach]
    means = moving_mean(counts, reach)
    return np.where(np.isnan(counts), 0, means)[first - start : last - start]
