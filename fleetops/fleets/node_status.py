"""The nodes as they are now, for the commands."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from django.conf import settings
from redis import RedisError

from fleetops.access.permissions import FleetScope
from fleetops.fleets.controller import nodes
from fleetops.fleets.models import Replica
from serving.protocol.messages import NodeReport
from serving.protocol.redis_clients import connect


@dataclass(frozen=True)
class NodeStatus:
    name: str
    state: str
    address: str
    replicas: int
    cores: int
    memory_bytes: int
    free_bytes: int
    gpus: list[dict[str, Any]]
    allows_commands: bool


def nodes_for(held: FleetScope) -> list[NodeStatus]:
    """None for a reader of only some fleets: a node's figures tell of the others."""
    with suppress(RedisError):
        return node_statuses() if held.everywhere else []
    return []


def node_statuses() -> list[NodeStatus]:
    launched = Counter(Replica.objects.live().launched().values_list("node", flat=True))
    return [
        NodeStatus(
            name=name,
            state=seen.state,
            address=(report := seen.last_report or NodeReport(at=0)).address,
            replicas=launched[name],
            cores=report.cores,
            memory_bytes=report.memory_bytes,
            free_bytes=report.free_bytes,
            gpus=[gpu.model_dump() for gpu in report.gpus],
            allows_commands=report.allows_commands,
        )
        for name, seen in nodes.look(connect(settings.REDIS_URL)).items()
    ]
