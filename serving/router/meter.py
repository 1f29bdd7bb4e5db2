"""Busy time and queue times: counted in each router, summed in Redis, and taken from there as samples."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

METER = "fleetops:meter:"
BUSY = "busy_slot_us"
BUCKET_BOUNDS_MS = [step * 10**power for power in range(6) for step in (1, 2, 3, 5, 7)]


@dataclass(frozen=True)
class Reading:
    busy_slot_s: float
    # Requests by the upper bound of their queue time, in milliseconds.
    queue_times: dict[str, int]


class Meter:
    def __init__(self, redis: AsyncRedis) -> None:
        self._redis = redis
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def count_busy(self, fleet_id: str, slot_s: float) -> None:
        self._counts[fleet_id][BUSY] += round(slot_s * 1e6)

    def count_queue_time(self, fleet_id: str, queue_ms: float) -> None:
        bound = next((bound for bound in BUCKET_BOUNDS_MS if queue_ms <= bound), BUCKET_BOUNDS_MS[-1])
        self._counts[fleet_id][str(bound)] += 1

    async def flush(self) -> None:
        counts, self._counts = self._counts, defaultdict(Counter)
        async with self._redis.pipeline() as pipeline:
            for fleet_id, fields in counts.items():
                for field, amount in fields.items():
                    pipeline.hincrby(METER + fleet_id, field, amount)
            await pipeline.execute()


def take_reading(redis: Redis, fleet_id: str) -> Reading:
    """What all routers have counted since the last reading."""
    with redis.pipeline() as pipeline:
        pipeline.hgetall(METER + fleet_id)
        pipeline.delete(METER + fleet_id)
        fields, _ = pipeline.execute()
    counts = {field: int(amount) for field, amount in fields.items()}
    return Reading(busy_slot_s=counts.pop(BUSY, 0) / 1e6, queue_times=counts)


def percentile_ms(queue_times: Mapping[str, int], percent: int) -> int | None:
    """The bound of the bucket that holds the percentile; None where there were no requests."""
    total, seen = sum(queue_times.values()), 0
    for bound in sorted(queue_times, key=int):
        seen += queue_times[bound]
        if seen * 100 >= total * percent:
            return int(bound)
    return None
