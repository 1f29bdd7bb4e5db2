"""Bringing the stored replicas up to date with what their nodes say."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta

from django.utils import timezone
from redis import Redis

from fleetops.fleets.controller.nodes import Seen
from fleetops.fleets.metrics.retention import KEPT_FOR
from fleetops.fleets.models import Ejection, Replica
from serving.protocol import replica_flags, routing_table
from serving.protocol.messages import ReplicaReport, ReplicaState
from serving.protocol.replica_flags import MARK_S, ReplicaFlag

# Until then, a lost node's replicas serve again if it returns.
GIVEN_UP_AFTER = timedelta(hours=1)


def sync_replicas(
    redis: Redis, live: Sequence[Replica], nodes: Mapping[str, Seen], held: Mapping[str, str]
) -> None:
    """`held` has the replicas that an operator keeps out of rotation, each with why."""
    told = {}
    for replica in live:
        seen = nodes[replica.node]
        if seen.report is None:
            if not replica.is_listed:
                _miss(redis, replica, seen)
            _hold(replica, held.get(replica.id))
            continue
        report = seen.report.replicas.get(replica.id)
        if (
            report
            and report.state == ReplicaState.READY
            and replica.id in held
            and replica.state != ReplicaState.DRAINING
        ):
            _hold(replica, held[replica.id])
        else:
            _follow(replica, report)
        for ejection in report.ejections if report else ():
            told[replica, datetime.fromtimestamp(ejection.at, UTC)] = ejection.reason
    _keep_ejections({key: reason for key, reason in told.items() if key[1] > timezone.now() - KEPT_FOR})


def _hold(replica: Replica, reason: str | None) -> None:
    if reason and replica.state == ReplicaState.READY:
        replica.ejections.create(fleet_id=replica.fleet_id, at=timezone.now(), reason=reason)
        replica.move_to(ReplicaState.EJECTED, reason)


def _follow(replica: Replica, report: ReplicaReport | None) -> None:
    # A node gives a reason only for a stop that was not ordered.
    has_failed = report and report.state == ReplicaState.STOPPED and report.reason
    if replica.state == ReplicaState.DRAINING and (replica.is_listed or not has_failed):
        if not replica.is_listed and (report is None or report.state == ReplicaState.STOPPED):
            replica.move_to(ReplicaState.STOPPED, replica.reason)
        return
    if replica.is_listed and (
        report is None or (report.state == ReplicaState.STARTING and not report.reason)
    ):
        # A node that has just taken it over has yet to say anything of it.
        return
    if report is None:
        if replica.state == ReplicaState.STARTING:
            return
        report = ReplicaReport(
            state=ReplicaState.STOPPED, reason="Its node no longer runs it.", url=replica.url
        )
    # A node drains by itself only a replica that it has given up on.
    state = ReplicaState.EJECTED if report.state == ReplicaState.DRAINING else report.state
    known = (replica.state, replica.reason, replica.pid, replica.served_model, replica.engine)
    if known == (state, report.reason, report.pid, report.model, report.engine):
        return
    replica.url, replica.pid, replica.log = report.url, report.pid, report.log
    replica.served_model, replica.device, replica.engine = report.model, report.device, report.engine
    replica.failed = state == ReplicaState.STOPPED
    if (start := report.cold_start) and replica.cold_start_s is None:
        replica.cold_start_s, replica.start_kind, replica.phases = start.seconds, start.kind, start.phases
        replica.unpublished = True
    replica.unpublished |= replica.failed and bool(replica.key) and replica.cold_start_s is None
    replica.move_to(state, report.reason)


def _miss(redis: Redis, replica: Replica, seen: Seen) -> None:
    """Silence alone says nothing about a replica."""
    node, reason = seen.node, f"Its node {seen.node.name} is lost."
    if replica.state == ReplicaState.DRAINING and not node.lost:
        if seen.is_unwatched and not routing_table.in_flight(redis, [replica.id])[replica.id]:
            replica.move_to(ReplicaState.STOPPED, replica.reason)
    elif node.lost and replica.reason != reason:
        replica_flags.put(redis, ReplicaFlag.EVACUATED, replica.id, MARK_S)
        if replica.state in (ReplicaState.STARTING, ReplicaState.DRAINING):
            replica.move_to(ReplicaState.STOPPED, reason)
        else:
            replica.ejections.create(fleet_id=replica.fleet_id, at=timezone.now(), reason=reason)
            replica.move_to(ReplicaState.EJECTED, reason)
    elif node.lost and node.silent_since and timezone.now() - node.silent_since > GIVEN_UP_AFTER:
        replica.move_to(ReplicaState.STOPPED, reason)


def _keep_ejections(told: Mapping[tuple[Replica, datetime], str]) -> None:
    if not told:
        return
    recent = Ejection.objects.filter(
        replica__in={each for each, _ in told}, at__gte=min(at for _, at in told)
    )
    known = set(recent.values_list("replica", "at"))
    for (replica, at), reason in told.items():
        if (replica.id, at) not in known:
            replica.ejections.create(fleet_id=replica.fleet_id, at=at, reason=reason)
