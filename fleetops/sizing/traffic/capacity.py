"""Learns how many requests an observed replica runs at once, from the steps in which one was full."""

import numpy as np

from fleetops.sizing.traffic.trace import Floats, Gauge, Trace

# Replicas that run more than this many times a figure show that it is not their capacity.
TOLERANCE = 1.2
# The fleet's figure is the median of this many of the last steps in which a replica was full.
FULL_STEPS = 20


def by_step(trace: Trace, learned: int) -> Floats:
    """Returns the nearest figure that the replicas did not exceed in between, or NaN.

    `learned` is the fleet's figure, for a trace that has none.
    """
    full, load = _when_full(trace), _load(trace)
    if np.isnan(full).all():
        holds = learned and not (load > TOLERANCE * learned).any()
        return np.asarray(np.maximum(load, learned if holds else np.nan))
    earlier, steps_since = _held(full, load)
    later, steps_until = (each[::-1] for each in _held(full[::-1], load[::-1]))
    return np.maximum(np.where(steps_since <= steps_until, earlier, later), load)


def latest(trace: Trace, learned: int) -> int:
    """Returns the fleet's figure after the trace, given the one before it. 0 is unknown."""
    full, load = _when_full(trace), _load(trace)
    if len(steps := np.flatnonzero(full > 0)[-FULL_STEPS:]):
        learned, load = max(1, round(np.median(full[steps]))), load[steps[-1] + 1 :]
    return 0 if (load > TOLERANCE * learned).any() else learned


def _load(trace: Trace) -> Floats:
    """Returns the requests that a replica ran, on average."""
    ready = trace.gauge(Gauge.READY)
    return np.nan_to_num(trace.gauge(Gauge.RUNNING) / np.where(ready >= 1, ready, np.nan))


def _when_full(trace: Trace) -> Floats:
    """Leaves out a replica that was full of long prompts while the others ran more."""
    full = trace.gauge(Gauge.SLOTS)
    return np.where((full > 0) & (_load(trace) <= TOLERANCE * full), full, np.nan)


def _held(full: Floats, load: Floats) -> tuple[Floats, Floats]:
    """Carries each figure forwards until the load exceeds it. Also returns its age in steps."""
    steps = np.arange(len(full))
    seen = np.maximum.accumulate(np.where(full > 0, steps, -1))
    exceeded = np.maximum.accumulate(np.where(load > TOLERANCE * full[seen], steps, -1))
    holds = (seen >= 0) & (exceeded < seen)
    return np.where(holds, full[seen], np.nan), np.where(holds, steps - seen, np.inf)
