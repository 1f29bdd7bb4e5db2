"""The fleets as they are now, for the dashboard and for `status`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.utils import timezone
from redis import RedisError

from fleetops.fleets.models import LOCAL_NODE, Fleet, Replica
from fleetops.fleets.samples import Summary, summarize
from serving.connections import connect
from serving.node import reports
from serving.orders import State
from serving.router import rotation

WINDOWS = (timedelta(minutes=1), timedelta(minutes=15))
FAILURES_SHOWN = 3
EJECTIONS_SHOWN = 10
EJECTIONS_SHOWN_FOR = timedelta(days=1)
FAILURES_SHOWN_FOR = timedelta(hours=1)


@dataclass(frozen=True)
class ReplicaStatus:
    id: str
    state: str
    reason: str
    pid: int | None
    url: str
    device: str
    engine: str
    slots: int
    in_flight: int | None
    cold_start_s: float | None


@dataclass(frozen=True)
class Failure:
    replica: str
    time: datetime | None
    reason: str


@dataclass(frozen=True)
class FleetStatus:
    name: str
    floor: int
    ceiling: int
    decision: int
    slots: int
    policy: str
    ready: int
    queued: int | None
    in_flight: int | None
    replicas: list[ReplicaStatus]
    recent: list[Summary]
    failures: list[Failure]
    ejections: list[Failure]


def outage() -> str | None:
    """Why the states that are stored may be out of date; None when all is well."""
    try:
        silent = reports.read(connect(settings.REDIS_URL), LOCAL_NODE) is None
    except RedisError:
        return "Redis does not answer."
    return "The node's keeper is silent." if silent else None


def status_of(fleets: Iterable[Fleet]) -> list[FleetStatus]:
    statuses: list[FleetStatus] = []
    for fleet in fleets:
        # A silent Redis is waited for once, and not once a fleet.
        statuses.append(_fleet_status(fleet, ask_redis=not statuses or statuses[-1].queued is not None))
    return statuses


def _fleet_status(fleet: Fleet, *, ask_redis: bool) -> FleetStatus:
    replicas = list(fleet.replicas.live())
    decision = fleet.decision_in_force()
    queued, in_flight = None, {}
    if ask_redis:
        with suppress(RedisError):
            redis = connect(settings.REDIS_URL)
            in_flight = rotation.in_flight(redis, [replica.id for replica in replicas])
            queued = rotation.queued(redis, fleet.id)
    failed = fleet.replicas.filter(failed=True, stopped_at__gt=timezone.now() - FAILURES_SHOWN_FOR)
    ejected = fleet.ejections.filter(at__gt=timezone.now() - EJECTIONS_SHOWN_FOR)
    return FleetStatus(
        name=fleet.name,
        floor=decision.floor,
        ceiling=decision.ceiling,
        decision=decision.entry_id,
        slots=fleet.slots,
        policy=fleet.policy,
        ready=sum(replica.state == State.READY for replica in replicas),
        queued=queued,
        in_flight=None if queued is None else sum(in_flight.values()),
        replicas=[_replica_status(replica, in_flight.get(replica.id)) for replica in replicas],
        recent=[summarize(fleet, window) for window in WINDOWS],
        failures=[
            Failure(r.id, r.stopped_at, r.reason) for r in failed.order_by("-stopped_at")[:FAILURES_SHOWN]
        ],
        ejections=[Failure(e.replica_id, e.at, e.reason) for e in ejected.order_by("-at")[:EJECTIONS_SHOWN]],
    )


def _replica_status(replica: Replica, in_flight: int | None) -> ReplicaStatus:
    return ReplicaStatus(
        id=replica.id,
        state=replica.state,
        reason=replica.reason,
        pid=replica.pid,
        url=replica.url,
        device=replica.device,
        engine=replica.engine,
        slots=replica.slots,
        in_flight=in_flight,
        cold_start_s=replica.cold_start_s and round(replica.cold_start_s, 2),
    )
