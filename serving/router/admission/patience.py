"""Learns how long callers wait, and defers the queued requests whose answers would come too late.

In a standing first-come queue, every request gets its slot just before its caller leaves, so none is
answered. A deferred request is not refused: it gets a slot when no fresher request wants one.
"""

import math
from bisect import bisect_right
from collections import deque
from typing import NamedTuple

from serving.router.admission.tickets import Claim, Priority

GIVE_UPS_KEPT, REMEMBERED_S = 32, 600
# A caller that has waited this many times as long as was expected is a more patient kind of caller.
OUTLASTED = 1.25


class ServiceTimes(NamedTuple):
    """From a request's slot to the first byte that its caller gets: the mean, and what few exceed."""

    usual_s: float
    long_s: float


class GiveUps:
    """How long the latest callers who gave up had waited."""

    def __init__(self) -> None:
        self._latest: deque[float] = deque(maxlen=GIVE_UPS_KEPT)
        self._sorted: list[float] = []
        self.last_at = 0.0

    def add(self, waited_s: float, now: float) -> None:
        self._latest.append(waited_s)
        self._sorted, self.last_at = sorted(self._latest), now

    def patience_s(self, waited_s: float) -> float:
        """The lower quartile, among the callers who waited about as long as this one has, or longer."""
        first, count = bisect_right(self._sorted, waited_s / OUTLASTED), len(self._sorted)
        return self._sorted[first + (count - first) // 4] if first < count else math.inf


class Patience:
    """One router's knowledge of its callers, for each key on each fleet, and for each whole fleet."""

    def __init__(self) -> None:
        self._give_ups: dict[tuple[str, str], GiveUps] = {}

    def note_give_up(self, claim: Claim, now: float) -> None:
        for key_id in (claim.caller.key_id, ""):
            self._give_ups.setdefault((claim.fleet_id, key_id), GiveUps()).add(now - claim.arrived_at, now)

    def forget_old(self, now: float) -> None:
        self._give_ups = {
            owner: each for owner, each in self._give_ups.items() if now - each.last_at < REMEMBERED_S
        }

    def priority_of(self, claim: Claim, now: float, answer: ServiceTimes, start: ServiceTimes) -> Priority:
        """`answer` is the time for a whole answer, and `start` for a stream's first token."""
        waited_s = now - claim.arrived_at
        priority = Priority.NORMAL
        if claim.timeout_s and waited_s < OUTLASTED * claim.timeout_s:
            priority = _priority(waited_s, claim.timeout_s, start if claim.stream else answer)
        # A stated timeout can be cut short by the program around the SDK, or by a proxy.
        give_ups = self._give_ups.get((claim.fleet_id, claim.caller.key_id))
        if give_ups is None and not claim.timeout_s:
            give_ups = self._give_ups.get((claim.fleet_id, ""))
        if give_ups:
            priority = max(priority, _priority(waited_s, give_ups.patience_s(waited_s), answer))
        return priority


def _priority(waited_s: float, patience_s: float, needs: ServiceTimes) -> Priority:
    # The lower bounds keep a short queue in order, even if most requests take longer than the patience.
    if waited_s > max(patience_s - needs.usual_s, patience_s / 2):
        return Priority.TOO_LATE
    at_risk = waited_s > max((patience_s - needs.long_s) / 2, patience_s / 10)
    return Priority.AT_RISK if at_risk else Priority.NORMAL
