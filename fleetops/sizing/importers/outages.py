"""Distinguishes missing data in a log from periods with no traffic."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fleetops import durations
from fleetops.sizing.importers.span import moment
from fleetops.sizing.traffic.trace import Trace

# A silence is an outage if this many requests were expected in it.
MISSED = 5000


def with_outages(trace: Trace, files: Sequence[tuple[float, float]]) -> Trace:
    """Marks as gaps the silences that last four days, or a day between files, or cut into busy traffic."""
    counts, step_s = trace.counts, trace.step_s
    busy = np.flatnonzero(counts)
    edge, day = max(1, round(600 / step_s)), round(86400 / step_s)
    outages = []
    for at in np.flatnonzero((np.diff(busy) - 1) * step_s >= 3600):
        begin, end = busy[at] + 1, busy[at + 1]
        rate = min(counts[max(0, begin - edge) : begin].mean(), counts[end : end + edge].mean())
        expected = rate * (end - begin)
        middle = (begin + end) // 2
        usual = any(
            not counts[max(0, other - edge) : other + edge].any()
            for other in (middle + days * day for days in (-7, -1, 1, 7))
            if 0 <= other < len(counts) and not begin <= other < end
        )
        in_a_file = any(first <= trace.start + middle * step_s <= last for first, last in files)
        if end - begin >= (4 if in_a_file else 1) * day or (expected >= MISSED and not usual):
            outages.append((begin, end))
    if not outages:
        return trace
    for begin, end in outages:
        counts[begin:end] = np.nan
    length = durations.describe(sum(end - begin for begin, end in outages) * step_s)
    since = moment(trace.start * trace.dated + outages[0][0] * step_s, trace.dated)
    note = f"Silence of {length}, first from {since}, was taken as missing data."
    return replace(trace, notes=(*trace.notes, note))
