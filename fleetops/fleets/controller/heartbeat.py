"""The controller's heartbeat in Redis. It also says how many replicas each fleet's traffic needs."""

import json
from collections.abc import Mapping

from django.utils.crypto import salted_hmac
from redis import Redis

from serving.protocol import redis_keys

# The controller steps every second.
TIMEOUT_S = 15


def publish(redis: Redis, needed: Mapping[str, int]) -> None:
    redis.set(redis_keys.CONTROLLER_HEARTBEAT, json.dumps(needed), ex=TIMEOUT_S)
    redis.set(redis_keys.SECRET_DIGEST, _digest_of_the_secret())


def read(redis: Redis) -> dict[str, int] | None:
    """The replicas needed, by fleet. None while the controller is not running."""
    return dict(json.loads(left)) if (left := redis.get(redis_keys.CONTROLLER_HEARTBEAT)) else None


def shares_the_secret(redis: Redis) -> bool:
    return redis.get(redis_keys.SECRET_DIGEST) in (None, _digest_of_the_secret())


def _digest_of_the_secret() -> str:
    return salted_hmac(redis_keys.SECRET_DIGEST, "", algorithm="sha256").hexdigest()[:16]
