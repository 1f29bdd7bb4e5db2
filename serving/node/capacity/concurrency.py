"""Learns how many requests an engine runs at once, from what it runs while others wait. No I/O."""

import math
from collections import deque
from dataclasses import dataclass

from serving.node.capacity.observation import Observation

# Requests wait for a step or two in any busy engine. A backlog is a wait that lasts this long.
BACKLOG_S = 0.4
# A backlog is over after this long with no request waiting, unless more wait in the fleet's queue.
BACKLOG_END_S = 0.6
# After a backlog the slots reopen by this factor at each observation, and fully after this long.
REOPEN_FACTOR, REOPENED_AFTER_S = 1.5, 5
PEAK_WINDOW_S = 600
MIN_TURNOVER = 3
# A learned limit is tested with more requests, at intervals that double between these.
FIRST_TEST_S, LAST_TEST_S = 10, 600


class RecentPeak:
    """The highest value of the last PEAK_WINDOW_S."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, int]] = deque()

    def add(self, at: float, value: int) -> None:
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((at, value))
        while self._falling[0][0] < at - PEAK_WINDOW_S:
            self._falling.popleft()

    @property
    def value(self) -> int:
        return self._falling[0][1] if self._falling else 0


@dataclass
class Backlog:
    """A time in which requests waited inside the engine, or were held back to stop that."""

    last_waiting_at: float
    # The most that ran while others waited, and how many requests have ended since that was reached.
    level: int = 0
    ended_at_level: int = 0
    # Since the last estimate of the mean.
    running_sum: int = 0
    observations: int = 0
    ended: int = 0


class ConcurrencyLearner:
    """An engine is full in one of two ways.

    It has a `limit` if a waiting request starts only when another ends, always at the same number. Otherwise,
    as when it cannot keep up with the prompts, `saturated_at` is the mean that it runs during a backlog.
    """

    def __init__(self, limit: int | None = None, saturated_at: int | None = None) -> None:
        self.limit, self.saturated_at = limit, saturated_at
        self.peak = RecentPeak()
        # While there is a backlog, and as it ends: the most requests that the replica should have.
        self.held_to: int | None = None
        self._measured_at = saturated_at or 0
        self._waiting_since = math.inf
        self._backlog: Backlog | None = None
        self._last: Observation | None = None
        self.has_backlog = False

    def update(self, seen: Observation) -> None:
        """Notices a backlog, and drops whatever the observation disproves."""
        last, self._last = self._last or seen, seen
        # Two observations must agree, because the routers' counts are not all from the same instant.
        self.peak.add(seen.at, running := min(last.running, seen.running))
        if self.limit and running > self.limit:
            self.limit, self.held_to = None, running + 1
        if self.saturated_at and running > self.saturated_at and not (last.waiting or seen.waiting):
            self.saturated_at = running if running <= 2 * self._measured_at else None
        self._waiting_since = min(self._waiting_since, seen.at) if seen.waiting else math.inf
        self.has_backlog = seen.at - self._waiting_since >= BACKLOG_S
        if self.has_backlog:
            self._backlog = self._backlog or Backlog(seen.at)
            # One more than it runs, so that it always has the next request at hand.
            self.held_to = max(0, min(seen.running, seen.in_flight - 1)) + 1
        if self._backlog:
            self._reopen(self._backlog, seen)
        elif not seen.queued:
            self.held_to = None
        else:
            self._widen(seen)

    def study(self, seen: Observation, refills_needed: int) -> None:
        """Learns from a backlog. A limit shows once `refills_needed` requests have replaced others."""
        if (backlog := self._backlog) is None:
            return
        if seen.kv_is_full or seen.running > backlog.level:
            backlog.level = seen.running if seen.waiting and not seen.kv_is_full else 0
            backlog.ended_at_level = 0
        elif seen.at - backlog.last_waiting_at <= BACKLOG_END_S:
            refilled = backlog.ended_at_level >= refills_needed
            if refilled and 0 < backlog.level == seen.running == self.peak.value:
                self.limit, self.saturated_at = backlog.level, None
            backlog.ended_at_level += seen.ended
        if seen.kv_is_full or self.limit == self.peak.value:
            backlog.running_sum = backlog.observations = backlog.ended = 0
            return
        backlog.ended += seen.ended
        if self.has_backlog:
            backlog.running_sum += seen.running
            backlog.observations += 1
        # Not before the requests have all been replaced, since one long prompt can hold up others too.
        if backlog.observations > MIN_TURNOVER:
            mean = backlog.running_sum / backlog.observations
            if backlog.ended >= max(MIN_TURNOVER * refills_needed, mean):
                self.saturated_at = self._measured_at = max(1, round(mean))
                backlog.running_sum = backlog.observations = backlog.ended = 0

    def _reopen(self, backlog: Backlog, seen: Observation) -> None:
        if seen.waiting:
            backlog.last_waiting_at = seen.at
        quiet_s = seen.at - backlog.last_waiting_at
        if quiet_s > REOPENED_AFTER_S or (quiet_s > BACKLOG_END_S and not seen.queued):
            self._backlog = None
        self._widen(seen)

    def _widen(self, seen: Observation) -> None:
        if not self.held_to or seen.waiting or seen.in_flight < self.held_to:
            return
        # An engine's gauges change only after a step, so no waiting does not yet show that all were taken.
        if seen.running >= 0.75 * self.held_to or self._backlog is None:
            is_near_limit = self._backlog and self.held_to >= (self.saturated_at or math.inf)
            self.held_to = self.held_to + 1 if is_near_limit else math.ceil(REOPEN_FACTOR * self.held_to)


class LimitTest:
    """Says when to try a full replica at another limit, in case its own has changed or was wrong."""

    def __init__(self) -> None:
        self._interval_s: float = FIRST_TEST_S
        self._due_at = math.inf
        self._limit = 0
        self.finished = 0
        # During a test: when it began, and how many more requests must end.
        self._began_at: float | None = None
        self._to_end = 0

    def is_running(self, seen: Observation, limit: int, requests: int) -> bool:
        if abs(limit - self._limit) > self._limit / 4:
            self._limit, self._interval_s, self._began_at = limit, FIRST_TEST_S, None
            self._due_at = seen.at + FIRST_TEST_S
        if self._began_at is not None:
            self._to_end -= seen.ended
            if seen.at - self._began_at > 1 and (self._to_end <= 0 or not seen.in_flight):
                self.finished += 1
                self._interval_s = min(2 * self._interval_s, LAST_TEST_S)
                self._began_at, self._due_at = None, seen.at + self._interval_s
        elif seen.at >= self._due_at and seen.queued and seen.in_flight >= limit:
            self._began_at, self._to_end = seen.at, requests
        return self._began_at is not None
