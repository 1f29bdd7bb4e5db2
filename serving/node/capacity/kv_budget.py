"""Learns how many tokens of requests a replica can be given before its KV cache is full. No I/O.

The routers count a request as its prompt plus its expected answer. The engine may use less, because requests
share prefixes and are not all near their ends, or more. So the budget follows the use that it reports.
"""

from serving.node.capacity.observation import Observation

# The share of the cache to fill. The rest is for answers that are longer than expected.
FILL = 0.95
# At each step the budget grows by at most this factor, or after a full cache shrinks by at least this one.
MAX_GROWTH, BACK_OFF = 2, 0.9
# Below this use, rounding up to whole blocks can make a few short requests look large.
TELLING_USAGE = 0.5
MIN_PERIOD_S = 1
SIZE_DECAY = 0.98


class KvBudget:
    def __init__(self, kv_tokens: int, *, may_overcommit: bool, fits: int | None = None) -> None:
        """`fits` is how many requests were found to fit in the cache of a replica like this one."""
        self.kv_tokens = kv_tokens
        self.tokens = FILL * kv_tokens
        self.has_been_full = fits is not None
        self._may_overcommit = may_overcommit
        self._fits = fits
        self._tokens_sum = self._requests_sum = 0.0
        self._began_at: float | None = None
        self._to_end, self._was_full = 0, False
        self._peak_usage = self._tokens_at_peak = 0.0

    @property
    def fits(self) -> int | None:
        """How many of the usual requests fit at once, or None before any has been seen."""
        if not self._tokens_sum:
            return self._fits
        return max(1, int(self.tokens * self._requests_sum / self._tokens_sum))

    def update(self, seen: Observation, *, has_free_slots: bool) -> None:
        if seen.tokens > 0 and seen.in_flight:
            self._tokens_sum = SIZE_DECAY * self._tokens_sum + seen.tokens
            self._requests_sum = SIZE_DECAY * self._requests_sum + seen.in_flight
            self.has_been_full |= seen.kv_is_full or (
                has_free_slots and seen.queued > 0 and self._is_spent(seen)
            )
            self._was_full |= seen.kv_is_full
            if seen.running and (seen.kv_usage or 0) > self._peak_usage:
                self._peak_usage = seen.kv_usage or 0
                self._tokens_at_peak = seen.tokens / seen.in_flight * seen.running
        self._to_end -= seen.ended
        # A period outlasts the requests that it began with, so that it includes their use at their longest.
        if self._began_at is None or (self._to_end <= 0 and seen.at - self._began_at >= MIN_PERIOD_S):
            if self._peak_usage and self._began_at is not None:
                self._adjust(FILL * self._tokens_at_peak / self._peak_usage)
            self._begin_period(seen if seen.in_flight else None)

    def _is_spent(self, seen: Observation) -> bool:
        return seen.tokens * (seen.in_flight + 1) / seen.in_flight > self.tokens

    def _begin_period(self, seen: Observation | None) -> None:
        self._began_at, self._to_end = (seen.at, max(1, seen.running)) if seen else (None, 0)
        self._peak_usage = self._tokens_at_peak = 0.0
        self._was_full = False

    def _adjust(self, filling: float) -> None:
        """`filling` is the budget that would have filled the cache at the period's peak."""
        usual = FILL * self.kv_tokens
        most = BACK_OFF * self.tokens if self._was_full else MAX_GROWTH * self.tokens
        least = usual / 10 if self._was_full or self._peak_usage >= TELLING_USAGE else min(usual, self.tokens)
        self.tokens = max(least, min(filling, most, most if self._may_overcommit else usual))
