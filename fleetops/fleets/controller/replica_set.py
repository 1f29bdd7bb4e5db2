"""Which replicas to add, where, and which to drain."""

import secrets
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property

from django.db.models import Max, QuerySet
from django.utils import timezone
from redis import Redis

from fleetops.fleets.backends.replica_spec import replica_spec_of, resource_request_of
from fleetops.fleets.controller.autoscaler import DesiredSize
from fleetops.fleets.controller.nodes import Seen, watcher
from fleetops.fleets.controller.rollout import FAILURES_NEEDED
from fleetops.fleets.models import Alert, Fleet, Replica, Roll
from fleetops.fleets.operations import PendingOperations
from serving.policy import placement
from serving.policy.placement import NodeCapacity, Unschedulable
from serving.protocol import routing_table
from serving.protocol.messages import ReplicaState

MAX_STARTING = 64
MAX_BACK_OFF_S = 60
SHUNNED_FOR = timedelta(minutes=10)
# Of the fleet, how many are replaced at a time.
SURGE_SHARE = 0.25
# A node that is stopping waits this long for its replicas' replacements.
LEAVING_PATIENCE_S = 60
# Those that serve nobody go first.
REMOVAL_ORDER = [ReplicaState.STARTING, ReplicaState.EJECTED, ReplicaState.READY]


class ReplicaSetController:
    """For one step of the control loop."""

    def __init__(
        self,
        redis: Redis,
        nodes: Mapping[str, Seen],
        rooms: Mapping[str, NodeCapacity],
        wishes: PendingOperations,
    ) -> None:
        self._redis, self._nodes, self._rooms = redis, nodes, rooms
        self._restarted, self._held = wishes.restarted, wishes.held

    def counted(self, live: Sequence[Replica]) -> list[Replica]:
        return [
            each
            for each in live
            if each.state != ReplicaState.DRAINING
            and (each.is_listed or not self._nodes[each.node].node.lost)
        ]

    def resize(self, fleet: Fleet, live: list[Replica], sized: DesiredSize) -> None:
        """Adds the new replicas to `live`."""
        if fleet.previous and sized.ceiling:
            lack = self._try_update(fleet, live, sized)
        else:
            lack = self._keep(fleet, list(live), live, sized.count, sized.reason)
        updating = fleet.previous or any(
            each.digest != replica_spec_of(fleet).digest for each in self.counted(live)
        )
        if lack and updating:
            is_waiting = fleet.roll == Roll.OLD_FIRST and _is_any_draining(live)
            hint = " The update waits. `fleet set --roll old-first` has an old replica make way."
            lack = "" if is_waiting else lack + hint * (fleet.roll == Roll.NEW_FIRST)
        fleet.alert(Alert.NO_ROOM, lack)
        is_short = _count_ready(live) < sized.count
        fleet.alert(Alert.CANNOT_START, _why_none_start(fleet) if is_short and not fleet.urls else "")

    def next_place(self, fleet: Fleet) -> placement.Placement:
        return placement.place(
            fleet.id, resource_request_of(fleet), list(self._rooms.values()), self._shunned[fleet.id]
        )

    @cached_property
    def _shunned(self) -> defaultdict[str, set[str]]:
        """By fleet, the nodes on which it has lately failed to start."""
        since, shunned = timezone.now() - SHUNNED_FOR, defaultdict(set)
        failed = Replica.objects.filter(failed=True, ready_at=None, stopped_at__gt=since)
        for fleet_id, node in failed.values_list("fleet", "node"):
            shunned[fleet_id].add(node)
        return shunned

    def _try_update(self, fleet: Fleet, live: list[Replica], sized: DesiredSize) -> str:
        """The old kind carries the load until one of the new has answered."""
        digest, wanted, is_old_first = (
            replica_spec_of(fleet).digest,
            sized.count,
            fleet.roll == Roll.OLD_FIRST,
        )
        old = [each for each in live if each.digest != digest]
        is_begun = self.counted([each for each in live if each.digest == digest])
        lack = "" if is_begun else self._add(fleet, live, 1)
        if lack and is_old_first:
            if not _is_any_draining(old):
                for replica in self._most_dispensable_first(self.counted(old)):
                    if self._make_way(fleet, replica):
                        break
            # Its place is for the new one.
            if _is_any_draining(old):
                wanted = min(wanted, len(self.counted(old)))
        old_lack = self._keep(fleet.as_before(), old, live, wanted, sized.reason)
        return lack or ("" if is_old_first else old_lack)

    def _keep(
        self, fleet: Fleet, own: list[Replica], live: list[Replica], wanted: int, why_fewer: str
    ) -> str:
        """Brings `own` toward `wanted` of the fleet's kind, new before old. Returns why some do not fit."""
        counted = self._most_dispensable_first(self.counted(own))
        digest = replica_spec_of(fleet).digest
        reasons = {each: why for each in counted if (why := self._why_replaced(fleet, digest, each))}
        current = [each for each in counted if each not in reasons]
        outgoing = self._drain_the_unneeded(reasons, _count_ready(counted) - wanted)
        surge = max(1, int(wanted * SURGE_SHARE))
        missing = wanted - len(current) - max(0, len(outgoing) - surge)
        if fleet.urls and wanted:
            # A spare server costs nothing to use, so none waits for one that is ailing.
            missing += sum(each.state != ReplicaState.READY and bool(each.reason) for each in current)
        for replica in current[: max(0, -missing)]:
            replica.move_to(ReplicaState.DRAINING, why_fewer)
        if missing <= 0:
            return ""
        starting = sum(each.state == ReplicaState.STARTING for each in current)
        lack = self._add(fleet, live, min(missing, _allowed_starting(fleet, digest) - starting))
        if lack:
            self._drain_before_replacing(fleet, outgoing, live)
        return lack

    def _drain_the_unneeded(self, replaced: Mapping[Replica, str], surplus: int) -> dict[Replica, str]:
        """Returns those that serve on until their successors are ready, each with why it goes."""
        outgoing = {}
        for replica, reason in replaced.items():
            overdue = (self._nodes[replica.node].leaving_s or 0) > LEAVING_PATIENCE_S
            if replica.state != ReplicaState.READY or surplus > 0 or overdue:
                surplus -= replica.state == ReplicaState.READY
                replica.move_to(ReplicaState.DRAINING, reason)
            else:
                outgoing[replica] = reason
        return outgoing

    def _drain_before_replacing(
        self, fleet: Fleet, outgoing: Mapping[Replica, str], live: Sequence[Replica]
    ) -> None:
        """With no room for successors, those on a stopping node go anyway. Others make way one at a time."""
        digest, is_old_first = replica_spec_of(fleet).digest, fleet.roll == Roll.OLD_FIRST
        settled = all(
            each.state == ReplicaState.READY or each.id in self._held or self._nodes[each.node].node.lost
            for each in live
        )
        for replica, reason in outgoing.items():
            may_go_first = replica.id in self._restarted if replica.digest == digest else is_old_first
            if self._nodes[replica.node].leaving_s is not None:
                replica.move_to(ReplicaState.DRAINING, reason)
                settled = False
            elif settled and may_go_first:
                settled = not self._make_way(fleet, replica)

    def _why_replaced(self, fleet: Fleet, digest: str, replica: Replica) -> str:
        if replica.digest != digest or (fleet.urls and replica.url not in fleet.urls):
            return f"Entry {fleet.configuration_id} changed what the fleet runs."
        if not fleet.urls and (seen := self._nodes[replica.node]).sheds_replicas:
            return f"Its node {replica.node} is {seen.state}."
        return self._restarted.get(replica.id, "")

    def _make_way(self, fleet: Fleet, replica: Replica) -> bool:
        """Drains it, but only if one of the fleet's kind would fit in its place."""
        try:
            self._rooms[replica.node].without(replica.place).fit(resource_request_of(fleet))
        except Unschedulable:
            return False
        replica.move_to(
            ReplicaState.DRAINING, self._why_replaced(fleet, replica_spec_of(fleet).digest, replica)
        )
        return True

    def _add(self, fleet: Fleet, live: list[Replica], count: int) -> str:
        recipe = replica_spec_of(fleet)
        kind = {"recipe": recipe.model_dump(mode="json"), "digest": recipe.digest, "setup": recipe.setup}
        if fleet.urls:
            spare = _spare_urls(fleet, [each for each in live if each.digest == recipe.digest])
            if node := watcher(self._nodes):
                for url in spare[: max(0, count)]:
                    live.append(fleet.replicas.create(url=url, node=node, slots=fleet.slots, **kind))
            return ""
        for _ in range(count):
            try:
                place = self.next_place(fleet)
            except Unschedulable as lack:
                # With no report at all, the site has only just started, or its outage is told elsewhere.
                return str(lack) if any(seen.report for seen in self._nodes.values()) else ""
            self._rooms[place.node].hold(fleet.id, place)
            placed = {"node": place.node, "gpu_ids": place.gpu_ids, "granted_bytes": place.granted_bytes}
            live.append(fleet.replicas.create(slots=fleet.slots, key=secrets.token_hex(24), **placed, **kind))
        return ""

    def _most_dispensable_first(self, replicas: list[Replica]) -> list[Replica]:
        in_flight = routing_table.in_flight(self._redis, [replica.id for replica in replicas])

        def rank(each: Replica) -> tuple[float, ...]:
            company = self._rooms[each.node].replicas[each.fleet_id]
            return (
                REMOVAL_ORDER.index(ReplicaState(each.state)),
                in_flight[each.id],
                -company,
                -each.ordered_at.timestamp(),
            )

        # Among equals the youngest, which if it is starting has the furthest to go.
        return sorted(replicas, key=rank)


def _count_ready(replicas: Sequence[Replica]) -> int:
    return sum(each.state == ReplicaState.READY for each in replicas)


def _is_any_draining(replicas: Sequence[Replica]) -> bool:
    return any(each.state == ReplicaState.DRAINING for each in replicas)


def _spare_urls(fleet: Fleet, live: list[Replica]) -> list[str]:
    """The server that failed most recently comes last."""
    taken = {replica.url for replica in live}
    failed_at = dict(fleet.replicas.filter(failed=True).values_list("url").annotate(Max("stopped_at")))
    return sorted(
        (url for url in fleet.urls if url not in taken), key=lambda url: failed_at.get(url, fleet.created_at)
    )


def _failures_in_a_row(fleet: Fleet, digest: str) -> QuerySet[Replica]:
    alike = fleet.replicas.filter(digest=digest)
    last_success = alike.aggregate(at=Max("ready_at"))["at"] or fleet.created_at
    return alike.filter(failed=True, ready_at=None, stopped_at__gt=last_success)


def _why_none_start(fleet: Fleet) -> str:
    failures = _failures_in_a_row(fleet, replica_spec_of(fleet.as_before()).digest).order_by("-stopped_at")
    latest = list(failures[:FAILURES_NEEDED])
    return f"Its replicas cannot start. {latest[0].reason}" if len(latest) == FAILURES_NEEDED else ""


def _allowed_starting(fleet: Fleet, digest: str) -> int:
    """After failed starts, one at a time and ever more slowly, until one succeeds."""
    if fleet.urls:
        return len(fleet.urls)
    if (due_at := retry_at(fleet, digest)) is None:
        return MAX_STARTING
    return 1 if timezone.now() >= due_at else 0


def retry_at(fleet: Fleet, digest: str) -> datetime | None:
    """When the back-off after its failed starts ends. None if none has failed since the last success."""
    failures = _failures_in_a_row(fleet, digest)
    last_failure: datetime | None = failures.aggregate(at=Max("stopped_at"))["at"]
    if last_failure is None:
        return None
    return last_failure + timedelta(seconds=min(MAX_BACK_OFF_S, 2 ** min(failures.count(), 10)))
