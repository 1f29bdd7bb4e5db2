"""What an operator needs when a fleet misses its target and may not grow."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from fleetops.fleets.controller import nodes
from fleetops.fleets.models import Replica
from fleetops.fleets.proposals import MAX_REPLICAS
from fleetops.fleets.snapshot import FleetSnapshot, SiteSnapshot
from serving.policy.placement import Unschedulable

RAISED_FOR = timedelta(hours=2)


@dataclass(frozen=True)
class Ceiling:
    needed: int | None
    # In all. None if nothing says what a replica takes, or what the nodes have.
    fitting: int | None
    # The fields of the decision form. Empty if no more would fit.
    proposal: dict[str, object]


def at_the_ceiling(scene: SiteSnapshot, own: FleetSnapshot) -> Ceiling:
    decision, fitting = own.decision, _fitting(scene, own)
    raised = min(max(own.needed or 0, decision.ceiling + 1), MAX_REPLICAS if fitting is None else fitting)
    needs = f" Its traffic needs about {own.needed} replicas." if (own.needed or 0) > decision.ceiling else ""
    # All of this is public, so it names no key and no volume.
    proposal = {
        "fixed": decision.floor,
        "ceiling": raised,
        "queue_target": f"{decision.queue_target_s:g}",
        "ends": f"{scene.at + RAISED_FOR:%Y-%m-%dT%H:%M}",
        "why": f"At {decision.ceiling}, requests wait longer than the target of "
        f"{decision.queue_target_s:g} s.{needs} "
        "This allows more for a while, and leaves time to find out whether the traffic will stay.",
        "replacing": own.fleet.latest_decision().entry_id,
    }
    return Ceiling(own.needed, fitting, proposal if raised > decision.ceiling else {})


def _fitting(scene: SiteSnapshot, own: FleetSnapshot) -> int | None:
    if own.fleet.backend.server_urls:
        return len(own.fleet.backend.server_urls)
    need = own.fleet.resource_request
    if not scene.has_redis or not (need.gpus or need.wanted_bytes):
        return None
    live = Replica.objects.live().filter(node__in=scene.nodes).brief()
    count = sum(each.node in scene.nodes and scene.nodes[each.node].state == "ready" for each in own.replicas)
    for room in nodes.rooms_of(scene.nodes, list(live)).values():
        with suppress(Unschedulable):
            while count < MAX_REPLICAS:
                room.hold(own.fleet.id, room.fit(need))
                count += 1
    return count
