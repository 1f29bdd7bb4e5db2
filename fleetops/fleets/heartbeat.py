"""The control loop's sign of life, which carries the replicas that each fleet's traffic needs."""

import json
from collections.abc import Mapping

from redis import Redis

HEARTBEAT = "fleetops:control"
# It steps every second.
SILENT_S = 15


def leave(redis: Redis, needed: Mapping[str, int]) -> None:
    redis.set(HEARTBEAT, json.dumps(needed), ex=SILENT_S)


def read(redis: Redis) -> dict[str, int] | None:
    """None while it is silent."""
    return dict(json.loads(left)) if (left := redis.get(HEARTBEAT)) else None
