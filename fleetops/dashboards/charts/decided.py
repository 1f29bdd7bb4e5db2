"""What the decisions said in each step of a window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import numpy as np
from django.db.models import F, Q

from fleetops.dashboards.charts.panels import Line
from fleetops.dashboards.charts.window import Window
from fleetops.fleets.models import Fleet


class Term(NamedTuple):
    entry_id: int
    floor: int
    ceiling: int
    queue_target_s: float
    begins_at: datetime
    ends_at: datetime | None


@dataclass(frozen=True)
class Decided:
    # The lowest floor and the highest ceiling.
    size: list[Line]
    target: list[Line]
    begun: list[Term]


def decided_in(fleet: Fleet, window: Window) -> Decided:
    since, held = window.begins, fleet.decisions.filter(Q(ends_at=None) | Q(ends_at__gt=F("begins_at")))
    lasting = held.filter(ends_at=None, begins_at__lte=since).order_by("-begins_at", "-entry_id")
    relevant = held.filter(Q(begins_at__gt=since) | Q(ends_at__gt=since) | Q(pk__in=lasting.values("pk")[:1]))
    rows = relevant.filter(begins_at__lte=window.ends).order_by("begins_at", "entry_id")
    terms = [*map(Term._make, rows.values_list(*Term._fields))]
    turns = [time.timestamp() for each in terms for time in (each.begins_at, each.ends_at) if time]
    starts = window.edges[:-1]
    moments = np.unique(
        np.clip([*starts, *turns], starts[0], max(starts[-1], window.ends.timestamp() - 1e-3))
    )
    said = np.full((len(moments), 3), np.nan)
    for each in terms:
        first, last = np.searchsorted(
            moments, [each.begins_at.timestamp(), each.ends_at.timestamp() if each.ends_at else np.inf]
        )
        said[first:last] = each.floor, each.ceiling, each.queue_target_s
    firsts = np.searchsorted(moments, starts)
    lowest, highest = np.fmin.reduceat(said, firsts), np.fmax.reduceat(said, firsts)
    return Decided(
        [_line("floor", lowest[:, 0].tolist()), _line("ceiling", highest[:, 1].tolist())],
        [_line("target", highest[:, 2].tolist())],
        [each for each in terms if each.begins_at >= since],
    )


def _line(name: str, values: Sequence[float]) -> Line:
    return Line(name, [None if math.isnan(value) else value for value in values])
