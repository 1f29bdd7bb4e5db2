"""A cold start's phases, from the moments that the keeper and the engine note."""

from collections.abc import Mapping

from serving.node.state_file import Kept
from serving.protocol.messages import PHASES, ColdStart, StartKind


def cold_start(kept: Kept, ends: Mapping[str, float], answered_at: float) -> ColdStart | None:
    """`ends` has the time at which each phase that the engine knows of ended."""
    if kept.launched_at is None:
        return None
    if kept.kind == StartKind.FORKED and "fork" in ends:
        ends = {**ends, "process": ends["fork"]}
    ends = {**ends, "placement": kept.launched_at, "warm-up": answered_at}
    phases: dict[str, float | None] = {}
    reached, known = min(kept.ordered_at, kept.launched_at), True
    for phase in PHASES:
        # What a standby did before the order took none of this start's time.
        end = min(max(reached, ends[phase]), answered_at) if phase in ends else None
        phases[phase] = round(end - reached, 3) if end is not None and known else None
        reached, known = end or reached, end is not None
    return ColdStart(seconds=max(0, answered_at - kept.ordered_at), kind=kept.kind, phases=phases)
