"""Whether a prediction held, and if not, why.

The traffic that came is replayed through the model that made the prediction. The step from the prediction
to the replay is the traffic's doing, and the step from the replay to what happened is the model's.
"""

from dataclasses import dataclass
from enum import StrEnum

from fleetops.fleets.notes import Verdict
from fleetops.sizing.simulation.course import PROMISED

# Two figures agree if they are this close: a share of the replicas, and percentage points within the target.
REPLICA_SHARE, LEAST_REPLICAS, POINTS = 0.1, 0.1, 2
# Far from the target, a little more load moves many points. This share of the late requests then agrees too.
LATE_SHARE = 0.25


class Cause(StrEnum):
    TRAFFIC = "traffic"
    MODEL = "model"
    BOTH = "traffic and model"
    CONFIGURATION = "configuration"
    # It did not run at the size that was decided.
    SIZE = "size"


@dataclass(frozen=True)
class Figures:
    replicas: float | None = None
    within_percent: float | None = None

    def __bool__(self) -> bool:
        return self.replicas is not None or self.within_percent is not None


def distance(one: Figures, other: Figures) -> float | None:
    """Over 1 if they disagree. None if they have no figure in common."""
    apart = []
    if one.replicas is not None and other.replicas is not None:
        apart.append(abs(one.replicas - other.replicas) / max(LEAST_REPLICAS, REPLICA_SHARE * one.replicas))
    if one.within_percent is not None and other.within_percent is not None:
        late = 100 - max(one.within_percent, other.within_percent)
        apart.append(abs(one.within_percent - other.within_percent) / max(POINTS, LATE_SHARE * late))
    return max(apart, default=None)


def judge(predicted: Figures, replayed: Figures, actual: Figures) -> tuple[Verdict, Cause | None]:
    """With no figures of its own, a decision predicts that its target is kept."""
    if predicted:
        missed_by = distance(predicted, actual)
        if missed_by is None:
            return Verdict.UNCLEAR, None
        if missed_by <= 1:
            # A fleet can run at the size that was predicted while every request waits.
            unchecked = predicted.within_percent is not None and actual.within_percent is None
            return Verdict.UNCLEAR if unchecked else Verdict.RIGHT, None
    elif actual.within_percent is None:
        return Verdict.UNCLEAR, None
    elif actual.within_percent >= 100 * PROMISED:
        return Verdict.RIGHT, None
    by_traffic, by_model = distance(predicted, replayed), distance(replayed, actual)
    if by_traffic is None or by_model is None:
        return Verdict.WRONG, None
    if min(by_traffic, by_model) > 1:
        return Verdict.WRONG, Cause.BOTH
    return Verdict.WRONG, Cause.TRAFFIC if by_traffic > by_model else Cause.MODEL
