"""What the decisions said in each step of a window."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fleetops.dashboards.charts.panels import Line
from fleetops.dashboards.charts.window import Window
from fleetops.fleets.models import Fleet
from fleetops.fleets.timeline import Period


@dataclass(frozen=True)
class DecidedSeries:
    # The lowest floor and the highest ceiling.
    size: list[Line]
    target: list[Line]
    begun: list[Period]


def decided_in(fleet: Fleet, window: Window) -> DecidedSeries:
    periods = [each for each in fleet.timeline(window.begins).periods if each.begins <= window.ends]
    changes, starts = [each.begins.timestamp() for each in periods], window.edges[:-1]
    moments = np.unique(
        np.clip([*starts, *changes], starts[0], max(starts[-1], window.ends.timestamp() - 1e-3))
    )
    terms = [(each.decision.floor, each.decision.ceiling, each.decision.queue_target_s) for each in periods]
    said = np.array([(np.nan,) * 3, *terms])[np.searchsorted(changes, moments, "right")]
    firsts = np.searchsorted(moments, starts)
    lowest, highest = np.fmin.reduceat(said, firsts), np.fmax.reduceat(said, firsts)
    return DecidedSeries(
        [_line("floor", lowest[:, 0].tolist()), _line("ceiling", highest[:, 1].tolist())],
        [_line("target", highest[:, 2].tolist())],
        [each for each in periods if each.begins >= window.begins],
    )


def _line(name: str, values: Sequence[float]) -> Line:
    return Line(name, [None if math.isnan(value) else value for value in values])
