"""What the routers are told of a fleet."""

from collections.abc import Sequence
from datetime import timedelta

from django.utils import timezone

from fleetops.fleets.models import Fleet, Replica
from serving.orders import State
from serving.router.rotation import Policy, Rotation, Rules, Target

# For so long, requests wait for a listed server to come back. Then they are refused at once.
OUTAGE_WAITED_OUT = timedelta(seconds=30)


def rotation_of(fleet: Fleet, live: Sequence[Replica]) -> Rotation:
    targets = [Target(r.id, r.url, r.served_model, r.slots) for r in live if r.state == State.READY]
    return Rotation(
        targets=targets,
        rules=Rules(
            Policy(fleet.policy), fleet.queue_limit, fleet.max_wait_s, fleet.stall_s, fleet.timeout_s
        ),
        upstream_keys=fleet.upstream_keys,
        takes_seeds=not fleet.urls,
        down=not targets and _is_down(fleet, live),
    )


def _is_down(fleet: Fleet, live: Sequence[Replica]) -> bool:
    if fleet.urls:
        if any(replica.state == State.STARTING and not replica.reason for replica in live):
            return False
        recently = timezone.now() - OUTAGE_WAITED_OUT
        decided_at = fleet.decision_in_force().entry.time
        return decided_at < recently and not fleet.replicas.filter(left_at__gt=recently).exists()
    # A launched replica is worth waiting for, unless the last one could not start and none is being tried.
    latest = fleet.replicas.order_by("ordered_at").last()
    return not live and latest is not None and latest.failed and latest.ready_at is None
