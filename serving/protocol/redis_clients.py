"""Redis clients that fail quickly: every caller has its own way to try again."""

from functools import cache

import redis
import redis.asyncio

TIMEOUT_S = 2


@cache
def connect(url: str) -> redis.Redis:
    return redis.Redis.from_url(
        url, decode_responses=True, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S
    )


def connect_async(url: str) -> redis.asyncio.Redis:
    return redis.asyncio.Redis.from_url(
        url, decode_responses=True, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S
    )


def shared_time(client: redis.Redis) -> float:
    """The one clock that all hosts can read."""
    seconds, microseconds = client.time()
    return float(seconds + microseconds / 1e6)


def cause_of(error: Exception) -> str:
    """A complaint about the URL would quote it, and so perhaps its password."""
    if isinstance(error, redis.RedisError):
        return str(error).rstrip(".")
    return "its URL is malformed; percent-encode any punctuation in the password"
