"""The verdict on a decision: whether its target was kept, whether its prediction held, and why not."""

from dataclasses import dataclass
from enum import StrEnum

from fleetops.fleets.entries.notes import Verdict
from fleetops.sizing.simulation.result import PROMISED

TARGET_PERCENT = 100 * PROMISED
# Two figures agree if they are this close: a share of the replicas, and percentage points within the target.
REPLICA_TOLERANCE_SHARE, MIN_REPLICA_TOLERANCE, TOLERANCE_POINTS = 0.1, 0.1, 2
# Far from the target, a little more load moves many points. This share of the late requests then agrees too.
LATE_TOLERANCE_SHARE = 0.25


class MissCause(StrEnum):
    TRAFFIC = "traffic"
    MODEL = "model"
    BOTH = "traffic and model"
    CONFIGURATION = "configuration"
    # It did not run at the size that was decided.
    SIZE = "size"


@dataclass(frozen=True)
class OutcomeFigures:
    replicas: float | None = None
    within_percent: float | None = None

    def __bool__(self) -> bool:
        return self.replicas is not None or self.within_percent is not None

    @property
    def keeps_target(self) -> bool | None:
        return None if self.within_percent is None else self.within_percent >= TARGET_PERCENT


@dataclass(frozen=True)
class VerdictResult:
    verdict: Verdict = Verdict.UNCLEAR
    # Each is None where it is not known, and the second also where no figure was predicted.
    target_kept: bool | None = None
    prediction_held: bool | None = None


def judge(predicted: OutcomeFigures, actual: OutcomeFigures) -> VerdictResult:
    """A missed target is wrong unless that was predicted. Doing better than predicted is never wrong."""
    kept, shortfalls = actual.keeps_target, _shortfalls(predicted, actual)
    stated = sum(value is not None for value in vars(predicted).values())
    held = True if 0 < stated == len(shortfalls) else None
    if any(each > 1 for each in shortfalls.values()):
        held = False
    if held is False or (kept is False and predicted.keeps_target is not False):
        return VerdictResult(Verdict.WRONG, kept, held)
    # A fleet can run at the size that was predicted while every request waits.
    if kept is None or (predicted and not shortfalls):
        return VerdictResult(Verdict.UNCLEAR, kept, held)
    return VerdictResult(Verdict.RIGHT, kept, held)


def did_better(predicted: OutcomeFigures, actual: OutcomeFigures) -> bool:
    return any(each < -1 for each in _shortfalls(predicted, actual).values())


def cause_of_miss(
    predicted: OutcomeFigures, replayed: OutcomeFigures, actual: OutcomeFigures
) -> MissCause | None:
    """For a model's prediction. `replayed` is what the same model says of the traffic that came.

    The step from the prediction to the replay is due to the traffic, and from there on to the model.
    """
    missed = {name for name, shortfall in _shortfalls(predicted, actual).items() if shortfall > 1}
    by_traffic, by_model = (
        max((abs(each) for name, each in _shortfalls(*step).items() if name in missed), default=None)
        for step in ((predicted, replayed), (replayed, actual))
    )
    if by_traffic is None or by_model is None:
        return None
    if min(by_traffic, by_model) > 1:
        return MissCause.BOTH
    return MissCause.TRAFFIC if by_traffic > by_model else MissCause.MODEL


def _shortfalls(expected: OutcomeFigures, actual: OutcomeFigures) -> dict[str, float]:
    """By how many tolerances each figure is worse than expected: over 1 is a miss, under -1 is better."""
    found = {}
    if expected.replicas is not None and actual.replicas is not None:
        tolerance = max(MIN_REPLICA_TOLERANCE, REPLICA_TOLERANCE_SHARE * expected.replicas)
        found["replicas"] = round((actual.replicas - expected.replicas) / tolerance, 6)
    if expected.within_percent is not None and actual.within_percent is not None:
        late = 100 - max(expected.within_percent, actual.within_percent)
        points = (expected.within_percent - actual.within_percent) / max(
            TOLERANCE_POINTS, LATE_TOLERANCE_SHARE * late
        )
        # Figures on either side of the target never agree.
        if expected.keeps_target != actual.keeps_target:
            points += 1 if expected.keeps_target else -1
        found["within_percent"] = round(points, 6)
    return found
