"""A node's report of its replicas, in Redis. It expires, so it is also the node's heartbeat."""

from typing import cast

from pydantic import TypeAdapter
from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.orders import Report

NODE = "fleetops:node:"
LIFETIME_S = 10
REPORTS = TypeAdapter(dict[str, Report])


async def publish(redis: AsyncRedis, node: str, reports: dict[str, Report]) -> None:
    await redis.set(NODE + node, REPORTS.dump_json(reports), ex=LIFETIME_S)


def read(redis: Redis, node: str) -> dict[str, Report] | None:
    """Reports by replica id; None while the node is silent, which says nothing about its replicas."""
    published = cast(str | None, redis.get(NODE + node))
    return None if published is None else REPORTS.validate_json(published)
