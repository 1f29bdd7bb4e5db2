"""Carries the routers' readings through Redis to the database, so that each is counted exactly once.

A router numbers its readings. Both it and Redis keep each one until the controller acknowledges storing it.
Delivery is therefore at least once, and the controller skips any number that it has already stored.
"""

import secrets
from collections import deque
from collections.abc import Iterable, Mapping
from typing import cast

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys

PROGRESS_TTL_S = 3600
# A router buffers an hour of readings. Redis buffers more, since it has every router's.
MAX_IN_ROUTER, MAX_IN_REDIS = 3600, 20_000
BATCH_SIZE = 100

# ARGV: the last number that the router believes Redis received, this batch's last number, then the batch.
# The batch is appended only if that belief is right. Returns the last numbers received and stored.
SEND = f"""
local progress = redis.call('HMGET', KEYS[2], 'received', 'stored')
local received = progress[1] or '0'
if received == ARGV[1] then
  received = ARGV[2]
  redis.call('RPUSH', KEYS[1], unpack(ARGV, 3))
  redis.call('LTRIM', KEYS[1], -{MAX_IN_REDIS}, -1)
  redis.call('HSET', KEYS[2], 'received', received)
  redis.call('EXPIRE', KEYS[2], {PROGRESS_TTL_S})
end
return {{received, progress[2] or '0'}}
"""


class Outbox:
    """One router's readings that have not been acknowledged yet."""

    def __init__(self, redis: AsyncRedis) -> None:
        self._redis = redis
        self.router_id = secrets.token_hex(8)
        self.next_number = 1
        self._received = 0
        self._unstored: deque[tuple[int, bytes]] = deque(maxlen=MAX_IN_ROUTER)

    def add(self, reading: bytes) -> None:
        """Queues an encoded reading, which must carry this outbox's `router_id` and `next_number`."""
        self._unstored.append((self.next_number, reading))
        self.next_number += 1

    async def send(self) -> None:
        """Sends what Redis lacks, which after a restart of Redis is everything that is not yet stored."""
        keys = (redis_keys.METER_READINGS, redis_keys.METER_PROGRESS + self.router_id)
        while unsent := [each for each in self._unstored if each[0] > self._received][:BATCH_SIZE]:
            numbers, readings = zip(*unsent, strict=True)
            reply = await self._redis.eval(SEND, len(keys), *keys, self._received, numbers[-1], *readings)
            self._received, stored = map(int, reply)
            while self._unstored and self._unstored[0][0] <= stored:
                self._unstored.popleft()


def waiting(redis: Redis) -> list[str]:
    """The readings in Redis, oldest first. They stay there until they are acknowledged."""
    return cast(list[str], redis.lrange(redis_keys.METER_READINGS, 0, -1))


def acknowledge(redis: Redis, readings: Iterable[str], stored: Mapping[str, int]) -> None:
    """Removes readings once they are committed. `stored` has each router's last stored number."""
    with redis.pipeline(transaction=False) as pipeline:
        # By value, since the list may have been trimmed or lost meanwhile.
        for reading in readings:
            pipeline.lrem(redis_keys.METER_READINGS, 1, reading)
        for router_id, number in stored.items():
            pipeline.hset(redis_keys.METER_PROGRESS + router_id, "stored", number)
            pipeline.expire(redis_keys.METER_PROGRESS + router_id, PROGRESS_TTL_S)
        pipeline.execute()
