"""Makes the verdict on a decision (right, wrong or unclear), and finds the cause of a miss."""

from dataclasses import dataclass
from enum import StrEnum

from fleetops.fleets.entries.notes import Verdict
from fleetops.sizing.simulation.result import TARGET_SHARE

TARGET_PERCENT = 100 * TARGET_SHARE
# Two figures match within these tolerances: a share of the replicas, and points of the on-time percentage.
REPLICA_TOLERANCE_SHARE, MIN_REPLICA_TOLERANCE, TOLERANCE_POINTS = 0.1, 0.1, 2
# Far from the target, a little more load moves many points, so this share of late requests also matches.
LATE_TOLERANCE_SHARE = 0.25


class MissCause(StrEnum):
    TRAFFIC = "traffic"
    MODEL = "model"
    BOTH = "traffic and model"
    CONFIGURATION = "configuration"
    # The fleet did not run at the size that was decided.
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
    # None if unknown. `prediction_held` is also None if nothing was predicted.
    target_kept: bool | None = None
    prediction_held: bool | None = None


def judge(predicted: OutcomeFigures, actual: OutcomeFigures) -> VerdictResult:
    """Makes the verdict. A missed target is wrong unless predicted; beating the prediction is never wrong."""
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
    """Whether any figure beat its prediction by more than the tolerance."""
    return any(each < -1 for each in _shortfalls(predicted, actual).values())


def cause_of_miss(
    predicted: OutcomeFigures, replayed: OutcomeFigures, actual: OutcomeFigures
) -> MissCause | None:
    """Attributes the miss of a model's prediction. `replayed` is that model's result on the actual traffic.

    The error from the prediction to the replay is due to the traffic, and the rest to the model.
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
    """Returns how much worse than expected each figure is, in tolerances. Over 1 is a miss."""
    found = {}
    if expected.replicas is not None and actual.replicas is not None:
        tolerance = max(MIN_REPLICA_TOLERANCE, REPLICA_TOLERANCE_SHARE * expected.replicas)
        found["replicas"] = round((actual.replicas - expected.replicas) / tolerance, 6)
    if expected.within_percent is not None and actual.within_percent is not None:
        late = 100 - max(expected.within_percent, actual.within_percent)
        tolerance = max(TOLERANCE_POINTS, LATE_TOLERANCE_SHARE * late)
        points = (expected.within_percent - actual.within_percent) / tolerance
        # Figures on opposite sides of the target never match.
        if expected.keeps_target != actual.keeps_target:
            points += 1 if expected.keeps_target else -1
        found["within_percent"] = round(points, 6)
    return found
