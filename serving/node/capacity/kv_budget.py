"""Learns how many tokens of requests a replica can be given before its KV cache is full. No I/O.

The routers count a request as its prompt plus its expected answer. The engine may use less, because requests
share prefixes and are not all near their ends, or more. So the budget follows the use that it reports.
"""

from dataclasses import dataclass

from serving.node.capacity.observation import Observation

# The share of the cache to fill at first. The rest is for answers that are longer than expected.
FILL = 0.95
# An engine that preempts does the most work with its cache full about this share of the time.
FULL_SHARE = 0.3
# In each period the budget grows by at most the first factor. Near a full cache, it moves by the second.
MAX_GROWTH, STEP = 2, 1.05
# Below this use, rounding up to whole blocks can make a few short requests look large.
TELLING_USAGE = 0.5
MIN_PERIOD_S = 1
SIZE_DECAY = 0.98
BACK_OFF, BACK_OFF_INTERVAL_S = 0.85, 5


@dataclass
class Period:
    """It outlasts the requests that it began with, so that it includes their use at their longest."""

    began_at: float
    to_end: int
    observations: int = 0
    # In how many of them the cache was full, and whether the budget ever held a request back.
    full: int = 0
    was_spent: bool = False
    peak_usage: float = 0
    tokens_at_peak: float = 0


class KvBudget:
    def __init__(self, kv_tokens: int, *, may_overcommit: bool, fits: int | None = None) -> None:
        """`fits` is how many requests were found to fit in the cache of a replica like this one."""
        self.kv_tokens = kv_tokens
        self.tokens = FILL * kv_tokens
        self.has_been_full = fits is not None
        self._may_overcommit = may_overcommit
        self._fits = fits
        self._tokens_sum = self._requests_sum = 0.0
        self._period: Period | None = None
        self._backed_off_at = 0.0

    @property
    def fits(self) -> int | None:
        """How many of the usual requests fit at once, or None before any has been seen."""
        if not self._tokens_sum:
            return self._fits
        return max(1, int(self.tokens * self._requests_sum / self._tokens_sum))

    def update(self, seen: Observation, *, has_free_slots: bool) -> None:
        if not (self._period or seen.in_flight):
            return
        period = self._period = self._period or Period(seen.at, max(1, seen.running) + seen.ended)
        if seen.tokens > 0 and seen.in_flight:
            self._tokens_sum = SIZE_DECAY * self._tokens_sum + seen.tokens
            self._requests_sum = SIZE_DECAY * self._requests_sum + seen.in_flight
            is_spent = has_free_slots and seen.queued > 0 and self._is_spent(seen)
            self.has_been_full |= seen.kv_is_full or is_spent
            period.observations += 1
            period.full += seen.kv_is_full
            period.was_spent |= is_spent
            if seen.running and seen.kv_usage and seen.kv_usage > period.peak_usage:
                period.peak_usage = seen.kv_usage
                period.tokens_at_peak = seen.tokens / seen.in_flight * seen.running
        period.to_end -= seen.ended
        if period.to_end <= 0 and seen.at - period.began_at >= MIN_PERIOD_S:
            if period.peak_usage:
                self._adjust(period)
            self._period = None

    def back_off(self, at: float) -> None:
        """Called when a full cache has made requests fail."""
        # The retries of one overflow can cause the next, before any budget applies to them.
        if at - self._backed_off_at > BACK_OFF_INTERVAL_S:
            self.tokens, self._backed_off_at = max(self.kv_tokens / 2, BACK_OFF * self.tokens), at
        self.has_been_full = True

    def _is_spent(self, seen: Observation) -> bool:
        return seen.tokens * (seen.in_flight + 1) / seen.in_flight > self.tokens

    def _adjust(self, period: Period) -> None:
        initial = FILL * self.kv_tokens
        # The budget that would just have filled the cache at the period's peak.
        wanted = period.tokens_at_peak / period.peak_usage
        if period.full > FULL_SHARE * period.observations:
            wanted = min(STEP * wanted, self.tokens / STEP)
        elif period.full:
            return
        elif not self._may_overcommit:
            wanted = min(FILL * wanted, initial)
        elif period.was_spent:
            wanted = max(wanted, STEP * self.tokens)
        if period.peak_usage < TELLING_USAGE and not period.full:
            wanted = max(wanted, min(initial, self.tokens))
        self.tokens = max(initial / 10, min(wanted, MAX_GROWTH * self.tokens))
