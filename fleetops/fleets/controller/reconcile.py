"""Moves what runs toward what was decided, a step at a time. Any step may be repeated or lost."""

from collections import defaultdict
from collections.abc import Sequence

from redis import Redis

from fleetops.fleets import operations, removal
from fleetops.fleets.backends.upstream_keys import store_keys_in_use
from fleetops.fleets.configuration import note_what_runs
from fleetops.fleets.controller import dispatch, heartbeat, nodes
from fleetops.fleets.controller.autoscaler import Autoscaler, DesiredSize
from fleetops.fleets.controller.errors import Failures
from fleetops.fleets.controller.replica_set import ReplicaSetController
from fleetops.fleets.controller.replica_sync import sync_replicas
from fleetops.fleets.controller.rollout import check_rollout
from fleetops.fleets.controller.routing import routing_table_of
from fleetops.fleets.entries.cold_starts import publish_cold_starts
from fleetops.fleets.models import LOCAL_NODE, Alert, Fleet, Replica
from serving.protocol import routing_table, wakeups
from serving.protocol.messages import ReplicaState


def reconcile(redis: Redis) -> None:
    wakeups.heed(redis)
    Step(redis).run()


def record_shutdown() -> None:
    """Other nodes' replicas go on running, for the next `up` to adopt."""
    for replica in Replica.objects.live().filter(node=LOCAL_NODE):
        replica.move_to(ReplicaState.STOPPED, "The site was shut down.")
    for fleet in Fleet.objects.exclude(replica_keys={}):
        store_keys_in_use(fleet, list(fleet.replicas.live()))
    removal.clean_up_all()


class Step:
    """An error in a phase ends only that phase, for that fleet. The fleet's replicas serve on."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._failures = Failures(Alert.STEP_FAILED)
        self._replicas = list(Replica.objects.live())
        self._live: defaultdict[str, list[Replica]] = defaultdict(list)
        for replica in self._replicas:
            self._live[replica.fleet_id].append(replica)
        self._fleets = list(
            Fleet.objects.live().filter(observed=False) | Fleet.objects.filter(id__in=self._live)
        )
        self._seen = nodes.survey(redis, self._replicas)
        self._orders = dispatch.Dispatcher(redis, self._seen)
        # The fleets whose rotation this step has published.
        self._routed: set[str] = set()

    def run(self) -> None:
        redis, fleet_ids = self._redis, [fleet.id for fleet in self._fleets]
        wishes = self._carry_out_operations()
        for fleet in self._fleets:
            self._observe(fleet, wishes)
        routing_table.forget_all_but(redis, fleet_ids)
        autoscaler = Autoscaler(redis, fleet_ids)
        live = [replica for own in self._live.values() for replica in own]
        resizer = ReplicaSetController(redis, self._seen, nodes.rooms_of(self._seen, live), wishes)
        needed = {}
        for fleet in self._fleets:
            if sized := self._resize(fleet, autoscaler, resizer):
                needed[fleet.id] = sized.needed
            self._route_and_order(fleet, sized, resizer)
        self._orders.stop_strays(self._replicas, self._routed)
        self._orders.send()
        heartbeat.leave(redis, needed)
        with_new_starts = set(Replica.objects.filter(unpublished=True).values_list("fleet", flat=True))
        for fleet in self._fleets:
            self._keep_records(fleet, has_new_starts=fleet.id in with_new_starts)
        self._failures.update_alerts(self._fleets)

    def _carry_out_operations(self) -> operations.PendingOperations:
        operated = operations.pending_operations(self._replicas)
        fleets = [
            fleet for fleet in self._fleets if any(each.id in operated for each in self._live[fleet.id])
        ]
        with self._failures.isolating("drain, restart or eject a replica", *fleets):
            return operations.carry_out(self._redis, self._replicas)
        return operations.PendingOperations()

    def _observe(self, fleet: Fleet, wishes: operations.PendingOperations) -> None:
        own = self._live[fleet.id]
        if fleet not in self._failures:
            with self._failures.isolating("update its replicas' states", fleet):
                sync_replicas(self._redis, own, self._seen, wishes.held)
        own[:] = [replica for replica in own if replica.state != ReplicaState.STOPPED]

    def _resize(
        self, fleet: Fleet, autoscaler: Autoscaler, resizer: ReplicaSetController
    ) -> DesiredSize | None:
        """None if the fleet is left as it is, because its states or its size are not known."""
        own = self._live[fleet.id]
        if fleet in self._failures:
            return None
        with self._failures.isolating("check its update", fleet):
            check_rollout(fleet, own)
        if fleet in self._failures:
            # It may have been changed and not saved.
            fleet.refresh_from_db()
        with self._failures.isolating("resize it", fleet):
            _follow_slots(fleet, own)
            sized = autoscaler.size(fleet, resizer.counted(own))
            resizer.resize(fleet, own, sized)
            return sized
        return None

    def _route_and_order(
        self, fleet: Fleet, sized: DesiredSize | None, resizer: ReplicaSetController
    ) -> None:
        own = self._live[fleet.id]
        with self._failures.isolating("update its routing", fleet):
            if sized is None:
                # Nothing may act on a change that was not saved.
                own[:] = fleet.replicas.live()
            decision, count = (
                (sized.decision, sized.count) if sized else (fleet.decision_in_force(), len(own))
            )
            store_keys_in_use(fleet, own)
            routing_table.publish(self._redis, fleet.id, routing_table_of(fleet, own, decision, count))
            self._routed.add(fleet.id)
        if fleet.id in self._routed:
            with self._failures.isolating("start or stop its replicas", fleet):
                self._orders.start_and_stop(fleet, own)
                store_keys_in_use(fleet, own)
        with self._failures.isolating("keep its standbys", fleet):
            may_grow = sized is not None and sized.count < sized.ceiling
            self._orders.want_standbys(fleet, own, resizer, may_grow=may_grow)

    def _keep_records(self, fleet: Fleet, *, has_new_starts: bool) -> None:
        own = self._live[fleet.id]
        with self._failures.isolating("publish what it runs", fleet):
            note_what_runs(fleet, own)
        if has_new_starts:
            with self._failures.isolating("publish its cold starts", fleet):
                publish_cold_starts(fleet, own)
        if fleet.removed_at and all(replica.state == ReplicaState.STOPPED for replica in own):
            with self._failures.isolating("delete its secrets", fleet):
                removal.clean_up(fleet)


def _follow_slots(fleet: Fleet, live: Sequence[Replica]) -> None:
    """Only the routers count an outside engine's slots, so it needs no restart."""
    for replica in live:
        if not (fleet.model or replica.recipe.get("model")) and replica.slots != fleet.slots:
            replica.slots = fleet.slots
            replica.save()
