"""Finds the floor, ceiling and queue-time target in each step of a window."""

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
    # The lowest floor and the highest ceiling of each step.
    size: list[Line]
    target: list[Line]
    # The decisions that came into force during the window.
    begun: list[Period]


def decided_in(fleet: Fleet, window: Window) -> DecidedSeries:
    periods = [each for each in fleet.timeline(window.begins).periods if each.begins <= window.ends]
    changes, starts = [each.begins.timestamp() for each in periods], window.edges[:-1]
    last = max(starts[-1], window.ends.timestamp() - 1e-3)
    moments = np.unique(np.clip([*starts, *changes], starts[0], last))
    terms = [(each.decision.floor, each.decision.ceiling, each.decision.queue_target_s) for each in periods]
    in_force = np.array([(np.nan,) * 3, *terms])[np.searchsorted(changes, moments, "right")]
    firsts = np.searchsorted(moments, starts)
    lowest, highest = np.fmin.reduceat(in_force, firsts), np.fmax.reduceat(in_force, firsts)
    return DecidedSeries(
        [_line("floor", lowest[:, 0].tolist()), _line("ceiling", highest[:, 1].tolist())],
        [_line("target", highest[:, 2].tolist())],
        [each for each in periods if each.begins >= window.begins],
    )


def _line(name: str, values: Sequence[float]) -> Line:
    return Line(name, [None if math.isnan(value) else value for value in values])
