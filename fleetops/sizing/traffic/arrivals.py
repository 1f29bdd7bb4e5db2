"""Generates arrival times from a trace: the real ones if it has them all, else random ones in each step."""

import math

import numpy as np
from numpy.typing import NDArray

from fleetops.sizing.traffic.trace import Floats, Trace, moving_mean

# Scaled-up traffic comes from more callers, who follow the trend and not each random burst.
TREND_S = 60
# A synthetic arrival copies one of this many nearby requests, so that the request mix follows the day.
NEIGHBOURS = 400


def arrival_times(
    trace: Trace, since_s: float, until_s: float, *, scale: float = 1.0, seed: int = 0
) -> tuple[Floats, NDArray[np.intp]]:
    """Returns offsets from the trace's start, and the index of the request that each copies, or -1."""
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
    width = min(NEIGHBOURS, len(known))
    lowest = np.clip(np.searchsorted(known, synthetic) - width // 2, 0, len(known) - width)
    copied = lowest + rng.integers(width, size=len(synthetic)) if width else np.full(len(synthetic), -1)
    times = np.concatenate([known[real], synthetic])
    order = np.argsort(times, kind="stable")
    return times[order], np.concatenate([real, copied])[order]


def trend(trace: Trace, first: int, last: int) -> Floats:
    """Returns the counts of these steps, smoothed over a minute. A gap counts as zero."""
    reach = int(TREND_S / 2 // trace.step_s)
    start = max(0, first - reach)
    counts = trace.counts[start : last + reach]
    means = moving_mean(counts, reach)
    return np.where(np.isnan(counts), 0, means)[first - start : last - start]
