"""The fleets as they are now, for `status`."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.utils import timezone
from redis import RedisError

from fleetops.fleets.controller import heartbeat
from fleetops.fleets.metrics.samples import RecentSummary, summarize
from fleetops.fleets.models import LOCAL_NODE, Fleet, Replica, ReplicaEvent
from fleetops.fleets.timeline import FOREVER, Period
from serving.protocol import node_reports, routing_table
from serving.protocol.messages import PHASES, NodeReport, ReplicaState
from serving.protocol.redis_clients import connect, shared_time
from serving.system.units import describe_bytes

WINDOWS = (timedelta(minutes=1), timedelta(minutes=15))
FAILURES_SHOWN = 3
SCALINGS_SHOWN = 10
NO_REDIS = "Redis does not answer."
# The keeper is restarted well within this.
OUTAGE_S = 10
EJECTIONS_SHOWN = EVENTS_SHOWN = 10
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
    start_kind: str
    # None for a phase that the engine hides.
    phases: dict[str, float | None]
    node: str
    gpus: list[str]
    revision: str


@dataclass(frozen=True)
class ScalingStatus:
    time: datetime
    before: int
    after: int
    reason: str
    readings: dict[str, float]


@dataclass(frozen=True)
class Scheduled:
    decision: int
    floor: int
    ceiling: int
    begins: datetime
    until: datetime | None


@dataclass(frozen=True)
class StandbyStatus:
    node: str
    pid: int | None
    ready: bool
    fault: str
    memory_bytes: int
    private_bytes: int

    @property
    def summary(self) -> str:
        if self.fault:
            return f"replicas start fresh. {self.fault}"
        memory, private = describe_bytes(self.memory_bytes), describe_bytes(self.private_bytes)
        return f"{'ready' if self.ready else 'loading'}, in {memory}, of which {private} is its alone."


@dataclass(frozen=True)
class Failure:
    replica: str
    time: datetime | None
    reason: str
    log: str = ""


@dataclass(frozen=True)
class EventStatus:
    replica: str
    time: datetime
    kind: str
    reason: str


@dataclass(frozen=True)
class FleetStatus:
    name: str
    # Then nothing here counts its replicas or its requests.
    observed: bool
    floor: int
    ceiling: int
    wanted: int
    queue_target_s: float
    decision: int
    until: datetime | None
    scheduled: list[Scheduled]
    # Those, and the returns after temporary decisions, each for as long as it will be in force.
    to_come: list[Scheduled]
    alerts: dict[str, str]
    dashboard: str
    updating: bool
    slots: int
    policy: str
    ready: int | None
    queued: int | None
    in_flight: int | None
    replicas: list[ReplicaStatus]
    recent: list[RecentSummary]
    failures: list[Failure]
    ejections: list[Failure]
    # Drains, restarts and stops.
    events: list[EventStatus]
    scalings: list[ScalingStatus]
    standbys: list[StandbyStatus]


def outage() -> str | None:
    """Why the states that are stored may be out of date; None when all is well."""
    try:
        if heartbeat.read(redis := connect(settings.REDIS_URL)) is None:
            return "The control loop is silent."
        own = node_reports.read_all(redis).get(LOCAL_NODE)
        is_silent = own and shared_time(redis) - own.at > OUTAGE_S
    except RedisError:
        return NO_REDIS
    return "The node's keeper is silent." if is_silent else None


def status_of(fleets: Iterable[Fleet]) -> list[FleetStatus]:
    nodes = None
    # A silent Redis is waited for once, and not once a fleet.
    with suppress(RedisError):
        now = shared_time(redis := connect(settings.REDIS_URL))
        nodes = {
            name: each for name, each in node_reports.read_all(redis).items() if now - each.at < OUTAGE_S
        }
    return [_fleet_status(fleet, nodes) for fleet in fleets]


def _fleet_status(fleet: Fleet, nodes: dict[str, NodeReport] | None) -> FleetStatus:
    replicas = list(fleet.replicas.live())
    decision = (timeline := fleet.timeline()).in_force
    queued, in_flight = None, {}
    if nodes is not None and fleet.backend.routed_here:
        with suppress(RedisError):
            redis = connect(settings.REDIS_URL)
            in_flight = routing_table.in_flight(redis, [replica.id for replica in replicas])
            queued = routing_table.queued(redis, fleet.id)
    failed = fleet.replicas.filter(failed=True, stopped_at__gt=timezone.now() - FAILURES_SHOWN_FOR)
    ejected = fleet.ejections.filter(at__gt=timezone.now() - EJECTIONS_SHOWN_FOR)
    events = fleet.replica_events.filter(at__gt=timezone.now() - FAILURES_SHOWN_FOR)
    events = events.exclude(kind=ReplicaEvent.Kind.FAILURE).order_by("-at")
    scalings, recipe = list(fleet.scalings.order_by("-id")[:SCALINGS_SHOWN]), fleet.replica_spec
    return FleetStatus(
        name=fleet.name,
        observed=not fleet.backend.routed_here,
        floor=decision.floor,
        ceiling=decision.ceiling,
        wanted=scalings[0].after if scalings else decision.floor,
        queue_target_s=decision.queue_target_s,
        decision=decision.entry_id,
        until=timeline.temporary_until,
        scheduled=[
            Scheduled(each.entry_id, each.floor, each.ceiling, each.begins_at, each.ends_at)
            for each in timeline.scheduled
        ],
        to_come=list(map(_to_come, timeline.to_come)),
        alerts=fleet.alerts,
        dashboard=fleet.dashboard_url,
        updating=any(replica.digest != recipe.digest for replica in replicas),
        scalings=[
            ScalingStatus(each.at, each.before, each.after, each.reason, each.readings) for each in scalings
        ],
        standbys=[
            StandbyStatus(node, **dict(standby))
            for node, report in sorted((nodes or {}).items())
            if fleet.standby and (standby := report.standbys.get(recipe.setup))
        ],
        slots=fleet.slots,
        policy=fleet.policy,
        ready=sum(replica.state == ReplicaState.READY for replica in replicas)
        if fleet.backend.routed_here
        else None,
        queued=queued,
        in_flight=None if queued is None else sum(in_flight.values()),
        replicas=[_replica_status(replica, in_flight.get(replica.id)) for replica in replicas],
        recent=[summarize(fleet, window) for window in WINDOWS],
        failures=[
            Failure(r.id, r.stopped_at, r.reason, r.log)
            for r in failed.order_by("-stopped_at")[:FAILURES_SHOWN]
        ],
        ejections=[Failure(e.replica_id, e.at, e.reason) for e in ejected.order_by("-at")[:EJECTIONS_SHOWN]],
        events=[EventStatus(e.replica_id, e.at, e.kind, e.reason) for e in events[:EVENTS_SHOWN]],
    )


def _to_come(period: Period) -> Scheduled:
    decision, until = period.decision, period.ends if period.ends < FOREVER else None
    return Scheduled(decision.entry_id, decision.floor, decision.ceiling, period.begins, until)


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
        start_kind=replica.start_kind,
        phases={phase: replica.phases[phase] for phase in PHASES if phase in replica.phases},
        node=replica.node,
        gpus=replica.gpu_ids,
        revision=(replica.spec.get("model") or {}).get("revision", ""),
    )
