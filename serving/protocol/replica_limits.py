"""How much a replica may be given right now, which its node agent tells the routers through Redis.

This changes too quickly for the routing table. If it expires, the table's slots apply.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, cast

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from serving.protocol import redis_keys

TTL_S = 15


class EngineQueue(NamedTuple):
    """Says which requests wait inside an engine: the newest. Times are by Redis's clock."""

    # Those that got their slots from this time on, and have no output, were waiting from `since` to `until`.
    waiting_from: float
    since: float
    until: float


class Limits(NamedTuple):
    slots: int
    # 0 if there is no limit.
    tokens: int = 0
    # Whether a full KV cache makes requests fail, so that each is counted at the most that it may take.
    strict: bool = False


class ReplicaLoad(NamedTuple):
    """What the routers have given a replica, and how many requests wait in its fleet's queue."""

    at: float
    in_flight: int
    tokens: int
    queued: int


async def read_load(redis: AsyncRedis, fleet_id: str, replica_id: str) -> ReplicaLoad:
    names = [f"held {replica_id}", f"tokens {replica_id}", f"queued {fleet_id}"]
    async with redis.pipeline(transaction=False) as pipeline:
        pipeline.time()
        pipeline.hmget(redis_keys.COUNTS, names)
        (seconds, microseconds), counts = await pipeline.execute()
    return ReplicaLoad(seconds + microseconds / 1e6, *(int(each or 0) for each in counts))


async def publish(
    redis: AsyncRedis, replica_id: str, limits: Limits, queue: EngineQueue | None = None
) -> None:
    """The admission script reads the limits, and passes the whole text on to the routers."""
    words = (*map(int, limits), *(queue or ()))
    await redis.set(redis_keys.REPLICA_LIMITS + replica_id, " ".join(map(str, words)), ex=TTL_S)


def engine_queue_in(published: str) -> EngineQueue | None:
    times = published.split()[len(Limits._fields) :]
    return EngineQueue(*map(float, times)) if times else None


async def add_engine_counts(redis: AsyncRedis, replica_id: str, counts: Mapping[str, float]) -> None:
    """Adds to a replica's figures for the next sample. The names are fields of `RequestCounts`."""
    async with redis.pipeline(transaction=False) as pipeline:
        for name, amount in counts.items():
            pipeline.hincrbyfloat(redis_keys.ENGINE_COUNTS, f"{replica_id} {name}", amount)
        await pipeline.execute()


def take_engine_counts(redis: Redis) -> dict[str, dict[str, float]]:
    """Returns the figures by replica, and removes them. Only charts use them, so a crash may lose some."""
    with redis.pipeline() as pipeline:
        pipeline.hgetall(redis_keys.ENGINE_COUNTS)
        pipeline.delete(redis_keys.ENGINE_COUNTS)
        stored, _ = pipeline.execute()
    by_replica = defaultdict[str, dict[str, float]](dict)
    for label, amount in cast(dict[str, str], stored).items():
        replica_id, name = label.split()
        by_replica[replica_id][name] = float(amount)
    return dict(by_replica)
