"""The end of a log, fetched from its node through Redis. It leaves the node only while someone looks."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.node import logs
from serving.protocol import redis_keys

# In place of a replica's id: the node's own log.
KEEPER = "keeper"
LINES, KEPT_S, MOST_AT_ONCE = 40, 15, 32
# A keeper looks once a second.
PATIENCE_S, POLL_S = 1.5, 0.05


def ask(redis: Redis, node: str, name: str, *, wait: bool) -> str | None:
    """The node's answer to this or a recent call. None if there is none."""
    with redis.pipeline() as together:
        together.sadd(redis_keys.LOG_TAILS_WANTED + node, name)
        together.expire(redis_keys.LOG_TAILS_WANTED + node, KEPT_S)
        together.execute()
    give_up_at = time.monotonic() + PATIENCE_S * wait
    while (
        tail := redis.get(f"{redis_keys.LOG_TAIL}{name} {node}")
    ) is None and time.monotonic() < give_up_at:
        time.sleep(POLL_S)
    return cast(str | None, tail)


async def answer(redis: AsyncRedis, node: str, replica_logs: Path, keys: Sequence[str]) -> None:
    for name in cast(list[str], await redis.spop(redis_keys.LOG_TAILS_WANTED + node, MOST_AT_ONCE)):
        # Never a path.
        if name.isalnum():
            log = (replica_logs.parent if name == KEEPER else replica_logs) / f"{name}.log"
            await redis.set(
                f"{redis_keys.LOG_TAIL}{name} {node}",
                await asyncio.to_thread(logs.tail, log, LINES, keys),
                ex=KEPT_S,
            )
