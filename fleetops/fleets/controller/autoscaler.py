"""Feeds the rule in serving/policy/scaling.py, and keeps each change with its reason."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import lru_cache
from statistics import fmean, median

import msgspec
from django.db.models import OuterRef, Subquery
from django.utils import timezone
from redis import Redis

from fleetops.fleets.controller import ceiling_alert, scaling_messages
from fleetops.fleets.metrics import arrivals
from fleetops.fleets.models import Decision, Fleet, Replica, Scaling
from fleetops.fleets.timeline import Timeline
from serving.policy import scaling
from serving.policy.scaling import ScalerState, ScalingCause, ScalingConfig, ScalingMetrics
from serving.protocol import redis_keys, routing_table
from serving.protocol.messages import ReplicaSpec, ReplicaState
from serving.protocol.redis_clients import shared_time
from serving.router.metrics import per_second

# Until one has been measured.
ASSUMED_START_S = 120
LISTED_START_S = 1
# Ahead of a decision's --from: this, and a cold start for each two replicas that it adds, up to three.
LEAD_S, MOST_LEAD_STARTS = 15, 3
STARTS_LEARNED = 20


@dataclass(frozen=True)
class History:
    fleet_id: str
    timeline: Timeline
    last_change: Scaling | None
    last_started: str | None

    @property
    def decision(self) -> Decision:
        return self.timeline.in_force

    def cold_starts(self, setup: str, ready: int) -> list[float]:
        """Only of replicas with that setup: another model's say nothing about the next start."""
        return _cold_starts(self.fleet_id, setup, self.last_started, ready) if self.last_started else []


def histories_of(fleet_ids: Collection[str]) -> dict[str, History]:
    own = {"fleet": OuterRef("id")}
    latest = (
        Scaling.objects.filter(**own).order_by("-id"),
        Replica.objects.filter(**own).started(),
    )
    fleets = Fleet.objects.filter(id__in=fleet_ids)
    rows = list(fleets.values_list("id", *(Subquery(each.values("pk")[:1]) for each in latest)))
    timelines = Decision.objects.timelines(fleet_ids)
    changes = Scaling.objects.in_bulk([row[1] for row in rows])
    return {
        fleet_id: History(fleet_id, timelines[fleet_id], changes.get(change), started)
        for fleet_id, change, started in rows
    }


@lru_cache(4096)
def _cold_starts(fleet_id: str, setup: str, *_signs_of_a_new_one: object) -> list[float]:
    measured = Replica.objects.filter(fleet=fleet_id, setup=setup).started()
    return [each or 0 for each in measured.values_list("cold_start_s", flat=True)[:STARTS_LEARNED]]


@dataclass(frozen=True)
class DesiredSize:
    count: int
    ceiling: int
    # Why a replica that is over that goes.
    reason: str
    decision: Decision
    # With no ceiling.
    needed: int = 0


class Autoscaler:
    """For one step of the control loop."""

    def __init__(self, redis: Redis, fleet_ids: Collection[str]) -> None:
        self._redis = redis
        now = int(shared_time(redis))
        until, self._seconds, self._traffic = per_second.read(
            redis, int(redis.get(redis_keys.SCALER_READ_UNTIL) or now - 2), now
        )
        redis.set(redis_keys.SCALER_READ_UNTIL, min(until, now))
        self._histories: dict[str, History] = {}
        # If one fleet's cannot be read, `size` reads each alone, and so fails only for that one.
        with suppress(Exception):
            self._histories = histories_of(fleet_ids)
        self._memories, self._timed_models = (
            redis.hgetall(redis_keys.SCALER_STATES),
            redis.hgetall(redis_keys.SCALER_MODELS),
        )
        if gone := self._memories.keys() - set(fleet_ids):
            redis.hdel(redis_keys.SCALER_STATES, *gone)
            redis.hdel(redis_keys.SCALER_MODELS, *gone)

    def size(self, fleet: Fleet, counted: Sequence[Replica]) -> DesiredSize:
        history = self._histories.get(fleet.id) or histories_of([fleet.id])[fleet.id]
        decision, last = history.decision, history.last_change
        if fleet.removed_at:
            return DesiredSize(0, 0, "The fleet was removed.", decision)
        # Until an update has worked, the replicas that are added are of the earlier kind.
        recipe = fleet.as_before().replica_spec
        readings, memory = self._readings(fleet, counted), self._recall(fleet, recipe, counted)
        starts = history.cold_starts(recipe.setup, readings.ready) or [ASSUMED_START_S]
        starts = [LISTED_START_S] if fleet.backend.server_urls else starts
        promise = ScalingConfig(
            decision.floor, decision.ceiling, decision.queue_target_s, fleet.slots, median(starts)
        )
        coming = _coming(history, max(starts))
        if coming:
            promise = replace(promise, floor=coming.floor, ceiling=max(coming.floor, decision.ceiling))
        before = last.after if last else 0
        verdict = scaling.scale(promise, before, readings, memory)
        self._redis.hset(redis_keys.SCALER_STATES, fleet.id, msgspec.json.encode(memory))
        if verdict.cause != ScalingCause.NONE:
            last = fleet.scalings.create(
                before=before,
                after=verdict.count,
                reason=scaling_messages.change(verdict, promise, readings, coming or decision),
                readings=asdict(readings)
                | {"demand_slots": verdict.demand_slots, "needed": verdict.needed}
                | {"arrivals_a_second": memory.arrivals, "mean_service_s": memory.service_s}
                | {
                    "margin": memory.margin,
                    "headroom": memory.headroom,
                    "cold_start_s": promise.cold_start_s,
                },
            )
        ceiling_alert.update(self._redis, fleet, promise, readings, verdict)
        return DesiredSize(
            verdict.count, promise.ceiling, last.reason if last else "", decision, verdict.needed
        )

    def _readings(self, fleet: Fleet, counted: Sequence[Replica]) -> ScalingMetrics:
        queued = routing_table.queued(self._redis, fleet.id)
        return ScalingMetrics(
            ready=sum(replica.state == ReplicaState.READY for replica in counted),
            starting=sum(replica.state == ReplicaState.STARTING for replica in counted),
            in_flight=sum(routing_table.in_flight(self._redis, [replica.id for replica in counted]).values()),
            queued=queued,
            waited_s=per_second.longest_wait_s(self._redis, fleet.id) if queued else 0,
            seconds=self._seconds,
            **self._traffic.get(fleet.id, {}),
        )

    def _recall(self, fleet: Fleet, recipe: ReplicaSpec, counted: Sequence[Replica]) -> ScalerState:
        model = _model_of(recipe.setup, recipe.upstream_model)
        try:
            memory = msgspec.json.decode(self._memories[fleet.id], type=ScalerState)
        except (KeyError, msgspec.DecodeError):
            memory = _from_samples(fleet, model)
        timed = self._timed_models.get(fleet.id)
        serving = (each for each in counted if each.state == ReplicaState.READY)
        # During a rollout the old model's answers still come in, so they are dropped when it ends.
        if timed != model and all(_model_of(e.setup, e.spec.get("upstream_model")) == model for e in serving):
            if timed:
                memory.service_s = memory.service_square = memory.answers = memory.full_service_s = 0
            self._redis.hset(redis_keys.SCALER_MODELS, fleet.id, model)
        return memory


def _model_of(setup: str, upstream_model: str | None) -> str:
    return f"{setup} {upstream_model or ''}"


def _from_samples(fleet: Fleet, model: str) -> ScalerState:
    """The latest service times in the database, of requests that came after any other model had left."""
    now = timezone.now()
    since = now - timedelta(days=1)
    left = fleet.replicas.filter(left_at__gt=since).values_list("setup", "spec", "left_at")
    for setup, recipe, left_at in left:
        if left_at and _model_of(setup, recipe.get("upstream_model")) != model:
            since = max(since, left_at)
    times: list[float] = []
    for _, block in arrivals.blocks(fleet, since, now):
        later = [each.service_ms / 1000 for each in block.services if each.arrived_at > since.timestamp()]
        times = later or times
    return (
        ScalerState(fmean(times), fmean(each * each for each in times), len(times))
        if times
        else ScalerState()
    )


def _coming(history: History, slowest_s: float) -> Decision | None:
    """The decision with a higher floor whose replicas must be started now, to be ready on time."""

    def is_due(decision: Decision) -> bool:
        added = decision.floor - history.decision.floor
        lead_s = LEAD_S + slowest_s * min(MOST_LEAD_STARTS, 1 + added / 2)
        return added > 0 and (decision.begins_at - timezone.now()).total_seconds() < lead_s

    return max(filter(is_due, history.timeline.scheduled), key=lambda each: each.floor, default=None)
