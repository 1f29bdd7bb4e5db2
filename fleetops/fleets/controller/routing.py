"""What the routers are told of a fleet."""

from collections.abc import Sequence
from datetime import timedelta

from django.utils import timezone

from fleetops.fleets.backends.replica_spec import replica_spec_of
from fleetops.fleets.models import Decision, Fleet, Replica
from serving.protocol.messages import ReplicaState
from serving.protocol.routing_table import RoutingConfig, RoutingPolicy, RoutingTable, Target

# For so long, requests wait for a listed server to come back. Then they are refused at once.
OUTAGE_WAITED_OUT = timedelta(seconds=30)


def routing_table_of(fleet: Fleet, live: Sequence[Replica], decision: Decision, wanted: int) -> RoutingTable:
    ready = [each for each in live if each.state == ReplicaState.READY]
    keys = fleet.replica_keys
    limits = (fleet.queue_limit, fleet.max_wait_s, fleet.stall_s, fleet.timeout_s)
    return RoutingTable(
        targets=[Target(r.id, r.url, r.served_model, r.slots, r.key or keys.get(r.id, "")) for r in ready],
        rules=RoutingConfig(RoutingPolicy(fleet.policy), *limits, decision.queue_target_s),
        upstream_keys={each.url: keys[each.id] for each in live if each.id in keys},
        probed_by={each.id: each.node for each in live if each.is_listed},
        takes_seeds=bool(fleet.model) and all(each.recipe.get("model") for each in ready),
        # A fleet that is asleep keeps its first request waiting.
        down=not ready and wanted > 0 and _is_down(fleet, live, decision),
    )


def _is_down(fleet: Fleet, live: Sequence[Replica], decision: Decision) -> bool:
    if fleet.urls:
        if any(replica.state == ReplicaState.STARTING and not replica.reason for replica in live):
            return False
        recently = timezone.now() - OUTAGE_WAITED_OUT
        return decision.begins_at < recently and not fleet.replicas.filter(left_at__gt=recently).exists()
    # A launched replica is worth waiting for, unless the last one could not start and none is being tried.
    latest = fleet.replicas.filter(digest=replica_spec_of(fleet).digest).order_by("ordered_at").last()
    return not live and latest is not None and latest.failed and latest.ready_at is None
