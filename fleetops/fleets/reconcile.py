"""Moves what runs toward what was decided, a step at a time. Any step may be repeated or lost."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from django.utils import timezone
from redis import Redis

from fleetops.fleets.cold_starts import publish_first_cold_start
from fleetops.fleets.configuration import note_what_runs
from fleetops.fleets.models import LOCAL_NODE, Ejection, Fleet, Replica
from fleetops.fleets.resizing import resize
from fleetops.fleets.routing import rotation_of
from fleetops.fleets.samples import KEPT_FOR
from serving.node import reports
from serving.node.tasks import order_start, order_stop
from serving.orders import Report, StartOrder, State, Task
from serving.router import rotation
from serving.weights import ModelSource

DRAIN_DEADLINE = timedelta(minutes=5)


def reconcile(redis: Redis) -> None:
    reported = reports.read(redis, LOCAL_NODE)
    if reported is not None:
        live = {replica.id: replica for replica in Replica.objects.live().select_related("fleet")}
        for replica in live.values():
            _observe(replica, reported.get(replica.id))
        _keep_ejections(live, reported)
        for replica_id, report in reported.items():
            if replica_id not in live and report.state != State.STOPPED:
                order_stop(LOCAL_NODE, replica_id)
    with_replicas = Replica.objects.live().values("fleet_id")
    fleets = Fleet.objects.live() | Fleet.objects.filter(id__in=with_replicas)
    rotation.forget_all_but(redis, [fleet.id for fleet in fleets])
    counts_are_whole = rotation.counts_are_whole(redis)
    for fleet in fleets:
        resize(redis, fleet)
        replicas = list(fleet.replicas.live())
        # Before any stop order: a replica is idle for good only once it is out of rotation.
        rotation.publish(redis, fleet.id, rotation_of(fleet, replicas))
        if reported is not None:
            _send_orders(redis, replicas, reported, counts_are_whole)
        note_what_runs(fleet)
        publish_first_cold_start(fleet)


def record_shutdown() -> None:
    for replica in Replica.objects.live():
        replica.move_to(State.STOPPED, "The site was shut down.")


def _observe(replica: Replica, report: Report | None) -> None:
    if replica.state == State.DRAINING:
        if report is None or report.state == State.STOPPED:
            replica.move_to(State.STOPPED, replica.reason)
        return
    if report is None:
        if replica.state == State.STARTING:
            return
        report = Report(state=State.STOPPED, reason="Its node no longer runs it.", url=replica.url)
    # A node drains by itself only a replica that it has given up on.
    state = State.EJECTED if report.state == State.DRAINING else report.state
    known = (replica.state, replica.reason, replica.pid, replica.served_model, replica.engine)
    if known == (state, report.reason, report.pid, report.model, report.engine):
        return
    replica.url, replica.pid = report.url, report.pid
    replica.served_model, replica.device, replica.engine = report.model, report.device, report.engine
    replica.failed = state == State.STOPPED
    if report.first_answer_at and replica.fleet.model:
        replica.cold_start_s = report.first_answer_at - replica.ordered_at.timestamp()
    replica.move_to(state, report.reason)


def _keep_ejections(live: Mapping[str, Replica], reported: Mapping[str, Report]) -> None:
    told = {
        (replica_id, datetime.fromtimestamp(ejection.at, UTC)): ejection.reason
        for replica_id in live.keys() & reported.keys()
        for ejection in reported[replica_id].ejections
        if ejection.at > (timezone.now() - KEPT_FOR).timestamp()
    }
    if told:
        known = Ejection.objects.filter(replica__in=live, at__gte=min(at for _, at in told))
        for replica_id, at in told.keys() - set(known.values_list("replica", "at")):
            replica = live[replica_id]
            replica.ejections.create(fleet_id=replica.fleet_id, at=at, reason=told[replica_id, at])


def _send_orders(
    redis: Redis, replicas: list[Replica], reported: Mapping[str, Report], counts_are_whole: bool
) -> None:
    in_flight = rotation.in_flight(redis, [r.id for r in replicas if r.state == State.DRAINING])
    for replica in replicas:
        if replica.state == State.STARTING and replica.id not in reported:
            order_start(replica.node, _start_order(replica))
        elif replica.state == State.DRAINING:
            overdue = replica.left_at and timezone.now() > replica.left_at + DRAIN_DEADLINE
            if overdue or (counts_are_whole and not in_flight[replica.id]):
                order_stop(replica.node, replica.id)


def _start_order(replica: Replica) -> StartOrder:
    fleet = replica.fleet
    return StartOrder(
        replica_id=replica.id,
        fleet_name=fleet.name,
        slots=replica.slots,
        fleet_id=fleet.id,
        task=Task(fleet.task),
        model=ModelSource(fleet.model, fleet.revision, fleet.trust_remote_code) if fleet.model else None,
        kv_cache_bytes=replica.kv_cache_bytes or None,
        url=replica.url,
        upstream_model=fleet.upstream_model,
    )
