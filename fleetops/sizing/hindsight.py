"""Replays the traffic that followed a decision through the model that was there when it was made."""

from dataclasses import dataclass, field, replace
from datetime import timedelta

import numpy as np

from fleetops.fleets.models import Decision, Fleet
from fleetops.sizing.activity import Activity
from fleetops.sizing.advice.advising import mean_replicas, within_percent
from fleetops.sizing.advice.question import Question
from fleetops.sizing.advice.results import Advice
from fleetops.sizing.consulting import advice_in
from fleetops.sizing.judging import Cause, Figures
from fleetops.sizing.knowing import basis_for
from fleetops.sizing.simulation.course import Column
from fleetops.sizing.simulation.simulator import Simulator
from fleetops.sizing.simulation.system import Size
from fleetops.sizing.simulation.workload import Workload
from fleetops.sizing.trace import Floats

CONSULTATIONS_SEARCHED = 50
# In percent of the work before.
USUAL_WORK = (85, 115)


@dataclass(frozen=True)
class Hindsight:
    replayed: Figures = field(default_factory=Figures)
    # In each part of the activity.
    replicas: Floats | None = None
    # The work that came, against that which the model was built on.
    work_percent: float | None = None
    # Whether the prediction is this model's own, and not somebody's estimate.
    advised: bool = False

    @property
    def traffic_changed(self) -> bool:
        return self.work_percent is not None and not USUAL_WORK[0] <= self.work_percent <= USUAL_WORK[1]

    def blame(self, cause: Cause | None) -> Cause | None:
        """A prediction that the model never made differs from the replay even on unchanged traffic."""
        if self.advised or self.work_percent is None:
            return cause
        if self.traffic_changed:
            return cause or Cause.TRAFFIC
        return Cause.MODEL if cause else None


def hindsight(fleet: Fleet, decision: Decision, predicted: Figures, activity: Activity) -> Hindsight:
    size = Size(decision.floor, decision.ceiling)
    if advice := _advice_behind(fleet, decision, predicted):
        system, work_before = advice.system, advice.mean_work
    else:
        basis = basis_for(fleet, Question(), decision.entry.time)
        before = Workload(basis.trace, basis.system.pace)
        system, work_before = basis.system, before.mean_work
    system = replace(system, queue_target_s=decision.queue_target_s)
    workload, first_ready = Workload(activity.trace, system.pace), activity.ready.means[0]
    course = Simulator(system, workload).run(size, ready=round(first_ready) if first_ready >= 0 else None)
    edges_s = np.arange(len(course.sums) + 1) * course.bin_s
    replica_s, seconds = (
        np.diff(np.interp(activity.edges_s, edges_s, np.concatenate([[0], np.cumsum(course[column])])))
        for column in (Column.READY_S if fleet.observed else Column.REPLICA_S, Column.SECONDS)
    )
    return Hindsight(
        Figures(mean_replicas(course, observed=fleet.observed), within_percent(course.within)),
        replica_s / np.where(seconds > 0, seconds, np.nan),
        round(100 * workload.mean_work / work_before),
        advised=advice is not None,
    )


def _advice_behind(fleet: Fleet, decision: Decision, predicted: Figures) -> Advice | None:
    # An entry's time is in whole seconds.
    earlier = fleet.consultations.filter(asked_at__lt=decision.entry.time + timedelta(seconds=1))
    wanted = (Size(decision.floor, decision.ceiling), predicted)
    for advice in filter(None, map(advice_in, earlier.order_by("-id")[:CONSULTATIONS_SEARCHED])):
        if any(
            (each.size, Figures(each.mean_replicas, each.within_percent)) == wanted for each in advice.options
        ):
            return advice
    return None
