"""A call for the control loop's next step now, and not at its next beat."""

from typing import Any

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys

NUDGE = "if redis.call('SET', KEYS[1], 1, 'NX', 'EX', 1) then redis.call('PUBLISH', KEYS[1], '') end"


def nudge(redis: Redis | AsyncRedis) -> Any:
    return redis.eval(NUDGE, 1, redis_keys.CONTROLLER_WAKEUP)


def heed(redis: Redis) -> None:
    """At the start of a step: whatever changes from now on needs another."""
    redis.delete(redis_keys.CONTROLLER_WAKEUP)
