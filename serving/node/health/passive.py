"""Passive health: sums up the routers' health signals for a replica since it became ready. It does no I/O."""

from collections import deque

from serving.protocol.health_reports import HealthSignal

# A router sends several signals a second for as long as it has requests on the replica.
SIGNAL_LIFETIME_S = 1.5
RECENT_REQUESTS, MIN_FAILURES, MIN_FAILING_SHARE = 20, 3, 0.25
# Streams with no progress for this many times `--stall` are stuck, even if the replica answers probes.
STUCK_STALLS = 2


class ReplicaHealth:
    def __init__(self, now: float) -> None:
        self.progress_at = now
        # A request has failed since the last inference probe.
        self.needs_probe = False
        self.last_error = ""
        self._ready_at = self._busy_since = now
        # By router: its latest signal, and when that arrived.
        self._signals: dict[str, tuple[float, HealthSignal]] = {}
        # For each recent signal: the requests that failed, and all that ended.
        self._results: deque[tuple[int, int]] = deque(maxlen=RECENT_REQUESTS)

    def add(self, router: str, signal: HealthSignal, now: float) -> None:
        if not self.in_flight(now):
            self._busy_since = now
        self._signals[router] = (now, signal)
        if signal.progressed:
            self.progress_at = now
        if signal.last_error:
            self.needs_probe, self.last_error = True, signal.last_error
        failed = sum(now - ago_s >= self._ready_at for ago_s in signal.blamed_s)
        if failed or signal.answered:
            self._results.append((failed, signal.answered + failed))

    def in_flight(self, now: float) -> int:
        return sum(signal.in_flight for signal in self._current(now))

    def excess_failures(self) -> tuple[int, int] | None:
        """If other replicas had to answer too many of its recent requests: how many, and out of how many."""
        failed = total = 0
        for more_failed, more in reversed(self._results):
            failed, total = failed + more_failed, total + more
            if failed >= max(MIN_FAILURES, total * MIN_FAILING_SHARE):
                return failed, total
            if total >= RECENT_REQUESTS:
                break
        return None

    def stalled_s(self, now: float) -> float:
        """How long it has had requests in flight and made no progress."""
        return now - max(self.progress_at, self._busy_since) if self.in_flight(now) else 0

    def overdue_s(self, now: float, *, full: bool = False) -> float:
        """The stalled time beyond what its requests may need. `full` allows the most: a probe would queue."""
        signals = self._current(now)
        allowed_s = [signal.prefill_s for signal in signals]
        if not any(signal.mid_stream for signal in signals):
            allowed_s += [max(signal.response_s, signal.max_response_s if full else 0) for signal in signals]
        return self.stalled_s(now) - max(allowed_s, default=0)

    def streams_are_stuck(self, now: float, stall_s: float) -> bool:
        is_streaming = any(signal.mid_stream for signal in self._current(now))
        return is_streaming and self.overdue_s(now) > STUCK_STALLS * stall_s

    def _current(self, now: float) -> list[HealthSignal]:
        self._signals = {
            name: last for name, last in self._signals.items() if now - last[0] < SIGNAL_LIFETIME_S
        }
        return [signal for _, signal in self._signals.values()]
