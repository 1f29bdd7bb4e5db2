"""What a fleet's decisions said at past moments."""

from typing import NamedTuple

import numpy as np

from fleetops.fleets.models import Fleet
from fleetops.sizing.trace import Floats


class Decided(NamedTuple):
    floor: Floats
    ceiling: Floats
    target_s: Floats


def decided_at(fleet: Fleet, moments: Floats) -> Decided:
    """Before the first decision, any size will do, and the target is the first one."""
    decisions = list(fleet.decisions.order_by("begins_at", "entry_id"))
    decided = np.tile([0, np.inf, decisions[0].queue_target_s], (len(moments), 1))
    for each in decisions:
        ends = each.ends_at.timestamp() if each.ends_at else np.inf
        holds = (each.begins_at.timestamp() <= moments) & (moments < ends)
        decided[holds] = each.floor, each.ceiling, each.queue_target_s
    return Decided(*decided.T)
