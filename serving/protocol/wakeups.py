"""A call for the control loop's next step now, and not at its next beat."""

from typing import Any

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

# lua/queue.lua knows this name too. It is a channel, and a key that says that a step is already due.
NUDGED = "fleetops:nudged"
NUDGE = "if redis.call('SET', KEYS[1], 1, 'NX', 'EX', 1) then redis.call('PUBLISH', KEYS[1], '') end"


def nudge(redis: Redis | AsyncRedis) -> Any:
    return redis.eval(NUDGE, 1, NUDGED)


def heed(redis: Redis) -> None:
    """At the start of a step: whatever changes from now on needs another."""
    redis.delete(NUDGED)
