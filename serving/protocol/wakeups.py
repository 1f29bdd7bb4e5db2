"""Asks the controller for its next step now, and not at its next scheduled time."""

from typing import Any

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys

WAKE_ONCE = "if redis.call('SET', KEYS[1], 1, 'NX', 'EX', 1) then redis.call('PUBLISH', KEYS[1], '') end"


def wake_controller(redis: Redis | AsyncRedis) -> Any:
    return redis.eval(WAKE_ONCE, 1, redis_keys.CONTROLLER_WAKEUP)


def reset(redis: Redis) -> None:
    """Called at the start of a step, so that any later change can ask for another."""
    redis.delete(redis_keys.CONTROLLER_WAKEUP)
