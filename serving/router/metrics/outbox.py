"""Carries the routers' readings through Redis to the database, so that each is counted exactly once.

A router numbers its readings, and keeps each until it hears that it is stored. Redis keeps it until then too.
So a reading may be delivered again, and the database skips any number that it already has.
"""

import secrets
from collections import deque
from collections.abc import Iterable, Mapping
from typing import cast

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys

PROGRESS_KEPT_S = 3600
# An hour's worth in a router; more in Redis, which holds every router's.
KEPT_IN_A_ROUTER, KEPT_IN_REDIS = 3600, 20_000
SENT_AT_ONCE = 100

# ARGV: the number that the router believes was received last, the number of the last one here, the readings.
SEND = f"""
local progress = redis.call('HMGET', KEYS[2], 'received', 'stored')
local received = progress[1] or '0'
if received == ARGV[1] then
  received = ARGV[2]
  redis.call('RPUSH', KEYS[1], unpack(ARGV, 3))
  redis.call('LTRIM', KEYS[1], -{KEPT_IN_REDIS}, -1)
  redis.call('HSET', KEYS[2], 'received', received)
  redis.call('EXPIRE', KEYS[2], {PROGRESS_KEPT_S})
end
return {{received, progress[2] or '0'}}
"""


class Outbox:
    """One router's readings that are not known to be stored."""

    def __init__(self, redis: AsyncRedis) -> None:
        self._redis = redis
        self.router_id = secrets.token_hex(8)
        self.next_number = 1
        self._received = 0
        self._unstored: deque[tuple[int, bytes]] = deque(maxlen=KEPT_IN_A_ROUTER)

    def add(self, reading: bytes) -> None:
        """The reading must bear `router_id` and `next_number`."""
        self._unstored.append((self.next_number, reading))
        self.next_number += 1

    async def send(self) -> None:
        """Sends what Redis lacks, which after a restart of Redis is everything that is not yet stored."""
        keys = (redis_keys.METER_READINGS, redis_keys.METER_PROGRESS + self.router_id)
        while unsent := [each for each in self._unstored if each[0] > self._received][:SENT_AT_ONCE]:
            numbers, readings = zip(*unsent, strict=True)
            reply = await self._redis.eval(SEND, len(keys), *keys, self._received, numbers[-1], *readings)
            self._received, stored = map(int, reply)
            while self._unstored and self._unstored[0][0] <= stored:
                self._unstored.popleft()


def waiting(redis: Redis) -> list[str]:
    """Oldest first. They stay in Redis until they are acknowledged."""
    return cast(list[str], redis.lrange(redis_keys.METER_READINGS, 0, -1))


def acknowledge(redis: Redis, readings: Iterable[str], stored: Mapping[str, int]) -> None:
    """Call it after the commit. `stored` has the number of each router's last stored reading."""
    with redis.pipeline(transaction=False) as pipeline:
        # By value, since the list may have been trimmed or lost meanwhile.
        for reading in readings:
            pipeline.lrem(redis_keys.METER_READINGS, 1, reading)
        for router_id, number in stored.items():
            pipeline.hset(redis_keys.METER_PROGRESS + router_id, "stored", number)
            pipeline.expire(redis_keys.METER_PROGRESS + router_id, PROGRESS_KEPT_S)
        pipeline.execute()
