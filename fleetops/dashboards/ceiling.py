"""Works out what an operator can do when a fleet misses its target at its ceiling."""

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
class CeilingOptions:
    needed: int | None
    # How many replicas would fit in all. None if a replica's needs, or the nodes' resources, are unknown.
    capacity: int | None
    # The decision form's fields for raising the ceiling. Empty if no more replicas would fit.
    proposal: dict[str, object]


def ceiling_options(site: SiteSnapshot, state: FleetSnapshot) -> CeilingOptions:
    decision, needed, capacity = state.decision, state.needed or 0, _capacity(site, state)
    raised = min(max(needed, decision.ceiling + 1), MAX_REPLICAS if capacity is None else capacity)
    needs = f" The traffic needs about {needed} replicas." if needed > decision.ceiling else ""
    # The decision is public, so it names no key and no volume.
    proposal = {
        "fixed": decision.floor,
        "ceiling": raised,
        "queue_target": f"{decision.queue_target_s:g}",
        "ends": f"{site.at + RAISED_FOR:%Y-%m-%dT%H:%M}",
        "why": f"At the ceiling of {decision.ceiling}, requests wait longer than the target of "
        f"{decision.queue_target_s:g} s.{needs} "
        "This raises the ceiling temporarily, to leave time to see whether the traffic lasts.",
        "replacing": state.fleet.latest_decision().entry_id,
    }
    return CeilingOptions(state.needed, capacity, proposal if raised > decision.ceiling else {})


def _capacity(site: SiteSnapshot, state: FleetSnapshot) -> int | None:
    if state.fleet.backend.server_urls:
        return len(state.fleet.backend.server_urls)
    need = state.fleet.resource_request
    if not site.has_redis or not (need.gpus or need.wanted_bytes):
        return None
    live = Replica.objects.live().filter(node__in=site.nodes).brief()
    count = sum(each.node in site.nodes and site.nodes[each.node].state == "ready" for each in state.replicas)
    for room in nodes.capacities_of(site.nodes, list(live)).values():
        with suppress(Unschedulable):
            while count < MAX_REPLICAS:
                room.reserve(state.fleet.id, room.fit(need))
                count += 1
    return count
