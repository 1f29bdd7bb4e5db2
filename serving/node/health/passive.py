"""What the routers have said of a replica since it was last ready, and what follows. No I/O, and no clock."""

from collections import deque

from serving.protocol.health_reports import HealthSignal

# A router speaks several times a second for as long as it has requests on the replica.
CURRENT_S = 1.5
OUTCOMES_JUDGED = 20
FAILURES_NEEDED, FAILING_SHARE = 3, 0.25
# Streams that stand still for this many stalls are stuck, though the replica answers a probe.
STUCK_STALLS = 2


class ReplicaHealth:
    def __init__(self, now: float) -> None:
        self.progress_at = now
        # A failure that no probe has looked into yet, and the latest of all.
        self.doubted = False
        self.last_failure = ""
        self._opened_at = self._busy_since = now
        self._waiting: dict[str, tuple[float, HealthSignal]] = {}
        self._outcomes: deque[tuple[int, int]] = deque(maxlen=OUTCOMES_JUDGED)

    def hear(self, router: str, evidence: HealthSignal, now: float) -> None:
        if not self.in_hand(now):
            self._busy_since = now
        self._waiting[router] = (now, evidence)
        if evidence.progressed:
            self.progress_at = now
        if evidence.doubt:
            self.doubted, self.last_failure = True, evidence.doubt
        failed = sum(now - ago_s >= self._opened_at for ago_s in evidence.blamed_s)
        if failed or evidence.answered:
            self._outcomes.append((failed, evidence.answered + failed))

    def in_hand(self, now: float) -> int:
        self._waiting = {router: said for router, said in self._waiting.items() if now - said[0] < CURRENT_S}
        return sum(evidence.in_hand for _, evidence in self._waiting.values())

    def failing(self) -> tuple[int, int] | None:
        """How many of its latest requests another replica had to answer, and of how many, if too many."""
        failed = total = 0
        for more_failed, more in reversed(self._outcomes):
            failed, total = failed + more_failed, total + more
            if failed >= max(FAILURES_NEEDED, total * FAILING_SHARE):
                return failed, total
            if total >= OUTCOMES_JUDGED:
                break
        return None

    def silence_s(self, now: float) -> float:
        """How long it has had work in hand and shown nothing for it."""
        return now - max(self.progress_at, self._busy_since) if self.in_hand(now) else 0

    def overdue_s(self, now: float, *, full: bool = False) -> float:
        """The part of its silence that its work does not explain. If it is full, a probe tells nothing."""
        silence_s = self.silence_s(now)
        said = [evidence for _, evidence in self._waiting.values()]
        explained_s = max((each.reading_s for each in said), default=0)
        if not self._mid_answer():
            answering_s = (max(each.answering_s, each.at_most_s * full) for each in said)
            explained_s = max([explained_s, *answering_s])
        return silence_s - explained_s

    def streams_are_stuck(self, now: float, stall_s: float) -> bool:
        return self.overdue_s(now) > STUCK_STALLS * stall_s and self._mid_answer()

    def _mid_answer(self) -> bool:
        return any(evidence.mid_answer for _, evidence in self._waiting.values())
