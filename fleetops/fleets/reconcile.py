"""Moves what runs toward what was decided, a step at a time. Any step may be repeated or lost."""

from collections import defaultdict

from redis import Redis

from fleetops.fleets import heartbeat, nodes, operations, ordering
from fleetops.fleets.autoscaling import Autoscaler
from fleetops.fleets.cold_starts import publish_cold_starts
from fleetops.fleets.configuration import note_what_runs
from fleetops.fleets.models import LOCAL_NODE, Fleet, Replica
from fleetops.fleets.observing import observe
from fleetops.fleets.resizing import Resizer
from fleetops.fleets.routing import rotation_of
from fleetops.fleets.updating import judge_update
from serving import nudges
from serving.orders import State
from serving.router import rotation


def reconcile(redis: Redis) -> None:
    nudges.heed(redis)
    live = list(Replica.objects.live())
    seen = nodes.survey(redis, live)
    wishes = operations.carry_out(redis, live)
    observe(redis, live, seen, wishes.held)
    live = [replica for replica in live if replica.state != State.STOPPED]
    by_fleet = defaultdict(list)
    for replica in live:
        by_fleet[replica.fleet_id].append(replica)
    fleets = list(Fleet.objects.live().filter(observed=False) | Fleet.objects.filter(id__in=by_fleet))
    fleet_ids = [fleet.id for fleet in fleets]
    rotation.forget_all_but(redis, fleet_ids)
    autoscaler, orders = Autoscaler(redis, fleet_ids), ordering.Orders(redis, seen)
    resizer = Resizer(redis, seen, nodes.rooms_of(seen, live), wishes)
    orders.stop_strays(live)
    needed = {}
    for fleet in fleets:
        own = by_fleet[fleet.id]
        judge_update(fleet, own)
        _follow_slots(fleet, own)
        sized = autoscaler.size(fleet, resizer.counted(own))
        needed[fleet.id] = sized.needed
        resizer.resize(fleet, own, sized)
        rotation.publish(redis, fleet.id, rotation_of(fleet, own, sized.decision, sized.count))
        orders.start_and_stop(fleet, own)
        orders.want_standbys(fleet, own, resizer, may_grow=sized.count < sized.ceiling)
    orders.send()
    heartbeat.leave(redis, needed)
    with_new_starts = set(Replica.objects.filter(unpublished=True).values_list("fleet", flat=True))
    for fleet in fleets:
        note_what_runs(fleet, by_fleet[fleet.id])
        if fleet.id in with_new_starts:
            publish_cold_starts(fleet, by_fleet[fleet.id])


def record_shutdown() -> None:
    """Other nodes' replicas go on running, for the next `up` to adopt."""
    for replica in Replica.objects.live().filter(node=LOCAL_NODE):
        replica.move_to(State.STOPPED, "The site was shut down.")


def _follow_slots(fleet: Fleet, live: list[Replica]) -> None:
    """Only the routers count an outside engine's slots, so it needs no restart."""
    for replica in live:
        if not (fleet.model or replica.recipe.get("model")) and replica.slots != fleet.slots:
            replica.slots = fleet.slots
            replica.save()
