"""The memory that one router gives to request bodies."""

from collections import Counter

from serving.api.errors import ApiError
from serving.api.request_body import MAX_BODY_BYTES

BODY_BUDGET_BYTES = 512 * 2**20
# Kept for keys that hold little, so that one key's flood leaves room for the others.
RESERVED_SHARE = 1 / 8


class BodyBudget:
    def __init__(self, limit_bytes: int = BODY_BUDGET_BYTES) -> None:
        self._limit = limit_bytes
        self._total = 0
        self._by_key: Counter[str] = Counter()

    def take(self, key_id: str, size: int) -> None:
        reserved = self._limit * RESERVED_SHARE
        holds_little = self._by_key[key_id] + size <= min(MAX_BODY_BYTES, reserved)
        if self._total + size > self._limit - (0 if holds_little else reserved):
            raise ApiError(
                429, "The site holds all the request bodies that it can. Try again.", code="queue_full"
            )
        self._total += size
        self._by_key[key_id] += size

    def give_back(self, key_id: str, size: int) -> None:
        self._total -= size
        self._by_key[key_id] -= size
