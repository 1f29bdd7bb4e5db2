"""A fleet's activity in several spans of time, for a decision that temporary ones interrupted."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetops.fleets.models import Fleet
from fleetops.sizing.cycles import POINTS, SHORTEST_POINT_S, Cycle
from fleetops.sizing.traffic.activity import Activity, Sum, activity_of
from fleetops.sizing.traffic.trace import Floats, Trace


def activities_in(fleet: Fleet, spans: Sequence[Cycle]) -> tuple[Activity, Activity]:
    """One for figures, with only the spans' parts, end to end; and one for charts, with the time between too.

    The trace of both has a gap between each two spans.
    """
    whole = _activity(fleet, Cycle(spans[0].begins, spans[-1].ends))
    if len(spans) == 1:
        return whole, whole
    whole = replace(whole, trace=_only_in(whole.trace, spans))
    pieces = [_activity(fleet, each) for each in spans]
    sums: dict[str, Any] = {
        name: _joined([getattr(each, name) for each in pieces])
        for name, value in vars(whole).items()
        if isinstance(value, Sum)
    }
    edges_s = np.cumsum(np.concatenate([[0], *(np.diff(each.edges_s) for each in pieces)]))
    slots = np.concatenate([each.slots for each in pieces])
    return replace(whole, edges_s=edges_s, slots=slots, **sums), whole


def _activity(fleet: Fleet, span: Cycle) -> Activity:
    parts = min(POINTS, span.seconds // SHORTEST_POINT_S)
    return activity_of(fleet, span.begins, span.ends, span.seconds / parts)


def _joined(sums: Sequence[Sum]) -> Sum:
    return Sum(np.concatenate([each.amounts for each in sums]), np.concatenate([each.per for each in sums]))


def _only_in(trace: Trace, spans: Sequence[Cycle]) -> Trace:
    bounds_s = [time.timestamp() - trace.start for each in spans for time in (each.begins, each.ends)]

    def inside(times_s: Floats) -> NDArray[np.bool_]:
        return np.asarray(np.searchsorted(bounds_s, times_s, "right") % 2 == 1)

    kept = inside((np.arange(len(trace.counts)) + 0.5) * trace.step_s)
    return replace(
        trace,
        counts=np.where(kept, trace.counts, np.nan),
        requests=trace.requests.pick(kept[trace.steps_at(trace.requests.arrived_s)]),
    )
