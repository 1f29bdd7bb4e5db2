"""The replicas that may be given requests, and how busy they are: the control loop's side of the ledger."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

from redis import Redis

ROTATION = "fleetops:rotation:"
QUEUE = "fleetops:queue:"
HOLDS = "fleetops:holds:"


@dataclass(frozen=True)
class Target:
    replica_id: str
    url: str
    model: str
    slots: int


def publish(redis: Redis, fleet_id: str, targets: Sequence[Target]) -> None:
    """Once this returns, no replica outside `targets` gets a new request."""
    redis.set(ROTATION + fleet_id, json.dumps([asdict(target) for target in targets]))


def queued(redis: Redis, fleet_id: str) -> int:
    return redis.zcard(QUEUE + fleet_id)


def in_flight(redis: Redis, replica_ids: Iterable[str]) -> dict[str, int]:
    ids = list(replica_ids)
    with redis.pipeline() as pipeline:
        for replica_id in ids:
            pipeline.zcard(HOLDS + replica_id)
        return dict(zip(ids, pipeline.execute(), strict=True))
