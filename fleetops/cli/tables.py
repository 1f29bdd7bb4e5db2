"""The tables that `status` and `node list` print in a terminal."""

from collections.abc import Mapping, Sequence

from fleetops.fleets.models import Replica
from fleetops.fleets.status import Json
from serving.system.host import describe_bytes

Rows = list[Sequence[object]]


def replica_rows(replicas: Sequence[Replica], in_flight: Mapping[str, int]) -> Rows:
    rows: Rows = [("  REPLICA", "STATE", "NODE", "PID", "IN FLIGHT", "URL", "NOTE")]
    for each in replicas:
        note = each.reason or each.engine
        rows.append((f"  {each.id}", each.state, each.node, each.pid, in_flight.get(each.id), each.url, note))
    return rows


def node_rows(nodes: Sequence[Json]) -> Rows:
    rows: Rows = [("NODE", "STATE", "ADDRESS", "REPLICAS", "CORES", "MEMORY", "COMMANDS", "GPUS")]
    for node in nodes:
        free, total = node["free_bytes"], node["memory_bytes"]
        memory = f"{describe_bytes(free)} free of {describe_bytes(total)}" if total else None
        commands = "allowed" if node["allows_commands"] else None
        gpus = ", ".join(f"{gpu['name']} ({describe_bytes(gpu['free_bytes'])} free)" for gpu in node["gpus"])
        identity = (node["name"], node["state"], node["address"])
        rows.append((*identity, node["replicas"], node["cores"] or None, memory, commands, gpus))
    return rows
