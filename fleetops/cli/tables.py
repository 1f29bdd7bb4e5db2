"""Rows for a terminal."""

from collections.abc import Sequence

from fleetops.fleets.node_status import NodeStatus
from fleetops.fleets.status import ReplicaStatus
from serving.system.units import describe_bytes

Rows = list[Sequence[object]]


def of_replicas(replicas: Sequence[ReplicaStatus]) -> Rows:
    rows = [("  " + r.id, r.state, r.node, r.pid, r.in_flight, r.url, r.reason or r.engine) for r in replicas]
    return [("  REPLICA", "STATE", "NODE", "PID", "IN FLIGHT", "URL", "NOTE"), *rows]


def of_nodes(nodes: Sequence[NodeStatus]) -> Rows:
    rows: Rows = [("NODE", "STATE", "ADDRESS", "REPLICAS", "CORES", "MEMORY", "COMMANDS", "GPUS")]
    for node in nodes:
        memory = (
            node.memory_bytes
            and f"{describe_bytes(node.free_bytes)} free of {describe_bytes(node.memory_bytes)}"
        )
        gpus = ", ".join(f"{gpu['name']} ({describe_bytes(gpu['free_bytes'])} free)" for gpu in node.gpus)
        commands = "allowed" if node.allows_commands else None
        rows.append(
            (
                node.name,
                node.state,
                node.address,
                node.replicas,
                node.cores or None,
                memory or None,
                commands,
                gpus,
            )
        )
    return rows
