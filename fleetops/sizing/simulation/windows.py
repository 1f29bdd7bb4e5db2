"""Which windows of a large workload are simulated request by request, and what they say of the whole.

A flow of the whole comes first. Windows are drawn in proportion to the late requests that it expects in them,
since a few minutes can hold most of a day's, and each then counts for the inverse of its chance.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleetops.sizing.simulation.fleet_model import FleetModel
from fleetops.sizing.simulation.result import Column, SimulationResult
from fleetops.sizing.simulation.workload import Workload
from fleetops.sizing.traffic.trace import Floats

WINDOW_BINS = 4
# The requests in all of a run's windows, unless the fewest windows hold more.
BUDGET, FEWEST, USUAL = 400_000, 12, 40
# A window lasts at least so many requests' time, and a bin a second.
SHORTEST_SERVICES, LONGEST_S = 8, 1800
MOST_WINDOWS = 20_000
# Where the flow expects nobody to be late, this share may still be.
DOUBT = 0.004


@dataclass(frozen=True)
class Chosen:
    # Each window's first bin.
    firsts: NDArray[np.intp]
    chances: Floats


def window_s(system: FleetModel, workload: Workload) -> float:
    # As a request meets it, which is the rate of the busy times.
    rates = np.diff(workload.due)
    rate = float(np.average(rates, weights=rates + 1e-12))
    service_s = workload.work_due_s[-1] / max(workload.due[-1], 1e-9) * system.stretches[-1]
    affordable_s = min(LONGEST_S, BUDGET / USUAL / max(rate, 1e-9))
    return float(max(affordable_s, SHORTEST_SERVICES * service_s, workload.seconds / MOST_WINDOWS))


def choose_windows(flow: SimulationResult, seed: int) -> Chosen:
    """Systematically through time, so that every part of the cycle has its share."""
    sums = _by_window(flow)
    weights, requests = _suspected(sums), sums[:, Column.ARRIVED]
    low, high = 0.0, 1 / max(weights[weights > 0].min(initial=np.inf), 1e-9)
    for _ in range(60):
        chances = np.minimum(1, (factor := (low + high) / 2) * weights)
        enough = chances @ requests >= BUDGET and chances.sum() >= FEWEST
        low, high = (low, factor) if enough else (factor, high)
    chances = np.minimum(1, high * weights)
    reached = np.floor(np.cumsum(chances) + np.random.default_rng([seed, 4]).random())
    picked = np.flatnonzero(np.diff(reached, prepend=0))
    return Chosen(picked * WINDOW_BINS, chances[picked])


def correct(flow: SimulationResult, chosen: Chosen, found: Floats) -> None:
    """`found` has a row of sums for each chosen window."""
    if not len(found):
        return
    expected = _by_window(flow)[chosen.firsts // WINDOW_BINS]
    counts_for = 1 / chosen.chances

    def ratio(of: Floats, to: Floats) -> float:
        return float(counts_for @ of / (counts_for @ to)) if counts_for @ to > 0 else 1

    late = _suspected(flow.sums).sum() * ratio(found[:, Column.LATE], _suspected(expected))
    where = flow[Column.LATE] if flow.total(Column.LATE) > late / 2 else _suspected(flow.sums)
    flow[Column.LATE][:] = np.minimum(where * late / (where.sum() or 1), flow[Column.ARRIVED].max())
    missed_s = float(counts_for @ (found - expected)[:, Column.QUEUE_S])
    flow[Column.QUEUE_S][:] *= max(0, 1 + missed_s / (flow.total(Column.QUEUE_S) or np.inf))
    for column, per in ((Column.SERVICE_S, Column.ANSWERED), (Column.REPLICA_S, Column.SECONDS)):
        each = ratio(found[:, column], expected[:, column]) / ratio(found[:, per], expected[:, per])
        flow[column][:] *= each


def _suspected(sums: Floats) -> Floats:
    return sums[:, Column.LATE] + DOUBT * sums[:, Column.ARRIVED]


def _by_window(course: SimulationResult) -> Floats:
    return np.add.reduceat(course.sums, np.arange(0, len(course.sums), WINDOW_BINS))
