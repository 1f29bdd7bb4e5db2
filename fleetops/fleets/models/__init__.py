from fleetops.fleets.models.decision import Decision
from fleetops.fleets.models.fleet import NAME_PATTERN, ROLLED_BACK, Alert, Fleet, new_fleet_id
from fleetops.fleets.models.metrics import ReadingOffset, Rollup, Sample, Traffic, UnroutedRollup
from fleetops.fleets.models.replicas import (
    LOCAL_NODE,
    Ejection,
    Intervention,
    Node,
    Replica,
    ReplicaEvent,
    Scaling,
    new_replica_id,
)
from fleetops.fleets.models.settings import DAY_S, DEFAULT_ROUTING, DEFAULT_SLOTS, SETTINGS, Roll

__all__ = [
    "DAY_S",
    "DEFAULT_ROUTING",
    "DEFAULT_SLOTS",
    "LOCAL_NODE",
    "NAME_PATTERN",
    "ROLLED_BACK",
    "SETTINGS",
    "Alert",
    "Decision",
    "Ejection",
    "Fleet",
    "Intervention",
    "Node",
    "ReadingOffset",
    "Replica",
    "ReplicaEvent",
    "Roll",
    "Rollup",
    "Sample",
    "Scaling",
    "Traffic",
    "UnroutedRollup",
    "new_fleet_id",
    "new_replica_id",
]
