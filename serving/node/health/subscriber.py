"""What a keeper learns through Redis: its fleets' rules, and the routers' evidence."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable

import msgspec
from redis import RedisError
from redis.asyncio import Redis

from serving.node.health.outliers import Timed
from serving.node.health.passive import ReplicaHealth
from serving.protocol import redis_keys, routing_table
from serving.protocol.health_reports import HealthReport
from serving.protocol.routing_table import RoutingTable

PACES_KEPT = 32
PEERS_COMPARED = 8
RECONNECT_S = 0.2
TESTIMONY = msgspec.json.Decoder(HealthReport)


class HealthSubscriber:
    def __init__(self, redis: Redis) -> None:
        self.redis = redis
        # Without it, a silence of the routers says nothing.
        self.connected = False
        self.dossiers: dict[str, ReplicaHealth] = {}
        self._rotations: dict[str, RoutingTable] = {}
        # By fleet, then by replica: also those on other nodes.
        self._paces: dict[str, dict[str, deque[Timed]]] = {}

    def rotation(self, fleet_id: str) -> RoutingTable:
        return self._rotations.get(fleet_id) or RoutingTable()

    async def learn_rotations(self, fleet_ids: Iterable[str]) -> None:
        """What Redis has lost stays as it was last known."""
        ids = list(set(fleet_ids))
        published = await self.redis.hmget(redis_keys.ROUTING_TABLES, ids) if ids else []
        for fleet_id, encoded in zip(ids, published, strict=True):
            if encoded:
                self._rotations[fleet_id] = known = routing_table.decode(str(encoded))
                earlier = self._paces.get(fleet_id, {})
                self._paces[fleet_id] = {
                    target.replica_id: earlier.get(target.replica_id) or deque(maxlen=PACES_KEPT)
                    for target in known.targets
                }

    def paces(self, fleet_id: str, replica_id: str) -> tuple[list[Timed], list[Timed]]:
        """The replica's own, and those of the peers that answered last."""
        by_replica = self._paces.get(fleet_id, {})
        others = [paces for name, paces in by_replica.items() if paces and name != replica_id]
        others.sort(key=lambda paces: paces[-1].ended_at)
        return list(by_replica.get(replica_id, ())), [
            each for paces in others[-PEERS_COMPARED:] for each in paces
        ]

    async def listen(self) -> None:
        while True:
            try:
                async with self.redis.pubsub() as channel:
                    await channel.subscribe(redis_keys.HEALTH_REPORTS)
                    async for message in channel.listen():
                        self.connected = True
                        if message["type"] == "message":
                            self._hear(TESTIMONY.decode(message["data"]))
            except (RedisError, OSError, msgspec.DecodeError):
                self.connected = False
                await asyncio.sleep(RECONNECT_S)

    def _hear(self, testimony: HealthReport) -> None:
        now = time.monotonic()
        for replica_id, evidence in testimony.replicas.items():
            if dossier := self.dossiers.get(replica_id):
                dossier.hear(testimony.router, evidence, now)
            if (paces := self._paces.get(evidence.fleet_id, {}).get(replica_id)) is not None:
                paces.extend(Timed(now, pace) for pace in evidence.paces)
