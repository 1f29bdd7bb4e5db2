"""The orders that nodes are sent. Each is repeated at every step until the node's report shows it done."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta

from django.utils import timezone
from redis import Redis

from fleetops.fleets.backends.replica_spec import replica_spec_of, sealed
from fleetops.fleets.controller.nodes import Seen
from fleetops.fleets.controller.replica_set import ReplicaSetController
from fleetops.fleets.models import Fleet, Replica
from serving.node import tasks
from serving.policy.placement import Unschedulable
from serving.protocol import replica_flags, routing_table
from serving.protocol.messages import NodeCommand, ReplicaSpec, ReplicaState, SealedSpec, StartCommand
from serving.protocol.redis_clients import shared_time
from serving.protocol.replica_flags import MARK_S, ReplicaFlag

DRAIN_DEADLINE = timedelta(minutes=5)
# For a node, so that the message stays small. The rest follow at the next step.
STARTS_A_STEP = 64


class Dispatcher:
    """For one step of the control loop."""

    def __init__(self, redis: Redis, nodes: Mapping[str, Seen]) -> None:
        self._redis = redis
        self._reports = {name: seen.report for name, seen in nodes.items() if seen.report}
        self._counts_are_whole = routing_table.counts_are_whole(redis)
        self._instructions = {node: NodeCommand() for node in self._reports}
        self._standbys: defaultdict[str, dict[str, SealedSpec]] = defaultdict(dict)

    def stop_strays(self, live: Sequence[Replica], routed: Collection[str]) -> None:
        """A node lets go of a server that has moved only if its fleet is `routed`, with the new owner."""
        known = {replica.id: replica for replica in live}
        for node, report in self._reports.items():
            for replica_id, told in report.replicas.items():
                if replica := known.get(replica_id):
                    is_stray = replica.node != node and replica.fleet_id in routed
                else:
                    is_stray = told.state not in (ReplicaState.DRAINING, ReplicaState.STOPPED)
                if is_stray:
                    self._instructions[node].stop.append(replica_id)

    def start_and_stop(self, fleet: Fleet, live: Sequence[Replica]) -> None:
        """Call it once the rotation is published: only then is a replica that is idle so for good."""
        in_flight = routing_table.in_flight(
            self._redis, [r.id for r in live if r.state == ReplicaState.DRAINING]
        )
        for replica in live:
            if replica.state == ReplicaState.DRAINING:
                self._stop_once_drained(replica, in_flight[replica.id])
            elif (
                replica.state == ReplicaState.STARTING or replica.is_listed
            ) and replica.node in self._reports:
                starts = self._instructions[replica.node].start
                if replica.id not in self._reports[replica.node].replicas and len(starts) < STARTS_A_STEP:
                    starts.append(self._start_order(fleet, replica))

    def want_standbys(
        self, fleet: Fleet, live: Sequence[Replica], resizer: ReplicaSetController, *, may_grow: bool
    ) -> None:
        """Where the fleet has replicas, and where its next would go."""
        for kind in [fleet, fleet.as_before()] if fleet.previous else [fleet]:
            if fleet.standby and (recipe := replica_spec_of(kind)).model:
                nodes = {each.node for each in resizer.counted(live) if each.setup == recipe.setup}
                with suppress(Unschedulable):
                    nodes |= {resizer.next_place(kind).node} if may_grow else set()
                for node in nodes:
                    self._standbys[node][recipe.setup] = sealed(recipe)

    def send(self) -> None:
        """One message a node. With one an order, repeats would fill its queue until each came too late."""
        for node, instruction in self._instructions.items():
            if sorted(wanted := self._standbys[node]) != self._reports[node].standbys_ordered:
                instruction.standbys = list(wanted.values())
            if instruction != NodeCommand():
                instruction.sent_at = shared_time(self._redis)
                tasks.send(node, instruction)

    def _stop_once_drained(self, replica: Replica, in_flight: int) -> None:
        overdue = replica.left_at and timezone.now() > replica.left_at + DRAIN_DEADLINE
        idle = replica.ready_at is None or (self._counts_are_whole and not in_flight)
        if not (overdue or idle):
            return
        if replica.node in self._reports:
            self._instructions[replica.node].stop.append(replica.id)
        if replica.is_listed:
            # It has no process to stop, so its node has no part in this.
            if not idle:
                replica_flags.put(self._redis, ReplicaFlag.EVACUATED, replica.id, MARK_S)
            replica.move_to(ReplicaState.STOPPED, replica.reason)

    def _start_order(self, fleet: Fleet, replica: Replica) -> StartCommand:
        recipe = ReplicaSpec.model_validate(replica.recipe)
        return StartCommand(
            **dict(sealed(recipe)) | {"slots": replica.slots},
            replica_id=replica.id,
            fleet_name=fleet.name,
            fleet_id=fleet.id,
            url="" if recipe.is_launched else replica.url,
            key=replica.key,
            gpu_ids=replica.gpu_ids,
            granted_bytes=replica.granted_bytes,
            standby=fleet.standby and recipe.model is not None,
            timeout_s=fleet.start_timeout_s,
            ordered_at=shared_time(self._redis) - (timezone.now() - replica.ordered_at).total_seconds(),
        )
