"""The fleets as they are now, in a number of queries that grows with neither them nor their replicas."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Q
from django.utils import timezone
from redis import RedisError

from fleetops.fleets import operations
from fleetops.fleets.controller import heartbeat, nodes
from fleetops.fleets.controller.autoscaler import History, histories_of
from fleetops.fleets.metrics import rollups
from fleetops.fleets.metrics.rollups import Slice
from fleetops.fleets.models import Fleet, Replica, Sample
from serving.policy.scaling import BUDGET
from serving.protocol import routing_table
from serving.protocol.messages import ReplicaState
from serving.protocol.redis_clients import connect
from serving.router.metrics import key_activity, per_second
from serving.router.metrics.key_activity import EarlierQueue
from serving.router.metrics.meter import percentile_ms

RECENT_S = 300
# What the last few samples show is taken to be going on now.
LATEST_S = 15
FAILURES_RECENT_FOR = timedelta(minutes=10)
# One is taken every five seconds.
SAMPLES_STALE_AFTER = timedelta(seconds=30)


@dataclass
class FleetSnapshot:
    fleet: Fleet
    history: History
    replicas: list[Replica] = field(default_factory=list)
    # Those that have lately stopped without being told to, newest first.
    failures: list[Replica] = field(default_factory=list)
    recent: Slice = field(default_factory=Slice)
    latest: Slice = field(default_factory=Slice)
    # Each is None while Redis, or the control loop, is silent.
    queued: int | None = None
    in_flight: int | None = None
    needed: int | None = None
    earlier_queue: EarlierQueue | None = None
    # Of the request that has been in the queue longest.
    waited_s: float = 0

    @property
    def wanted(self) -> int:
        return self.history.last_change.after if self.history.last_change else self.history.decision.floor

    @property
    def ready(self) -> int:
        return len(self.in_state(ReplicaState.READY))

    @property
    def queue_p99_s(self) -> float | None:
        return (bound_ms := percentile_ms(self.recent.queue_times, 99)) and bound_ms / 1000

    @property
    def late_percent(self) -> float:
        return 100 * self.recent.late / max(1, self.recent.requests)

    @property
    def failed_percent(self) -> float:
        return 100 * self.recent.failed / max(1, self.recent.requests)

    @property
    def misses_target(self) -> bool:
        return self.late_percent > 100 * BUDGET

    @property
    def queue_is_late(self) -> bool:
        return self.waited_s > self.history.decision.queue_target_s

    def in_state(self, state: ReplicaState) -> list[Replica]:
        return [each for each in self.replicas if each.state == state]


class SiteSnapshot:
    def __init__(self, fleets: Sequence[Fleet]) -> None:
        self.at, ids = timezone.now(), [fleet.id for fleet in fleets]
        histories = histories_of(ids)
        by_id = {fleet.id: FleetSnapshot(fleet, histories[fleet.id]) for fleet in fleets}
        self.conditions = list(by_id.values())
        lately_failed = Q(failed=True, stopped_at__gt=self.at - FAILURES_RECENT_FOR)
        # Not by fleet in SQL, where that index would lead through every replica that has ever stopped.
        for replica in Replica.objects.filter(Q(stopped_at=None) | lately_failed).brief():
            if own := by_id.get(replica.fleet_id):
                (own.failures if replica.stopped_at else own.replicas).append(replica)
        for own in self.conditions:
            own.replicas.sort(key=lambda each: (each.ordered_at, each.id))
            own.failures.sort(key=lambda each: each.stopped_at or self.at, reverse=True)
        now, minute_s = self.at.timestamp(), rollups.STEPS_S[0]
        end = now // minute_s * minute_s + minute_s
        for fleet_id, _, each in rollups.slices(ids, now - RECENT_S, end, minute_s):
            by_id[fleet_id].recent.absorb(each)
        for fleet_id, _, each in rollups.slices(ids, now - LATEST_S, end, rollups.SAMPLES):
            by_id[fleet_id].latest.absorb(each)
        self.sampled_at: datetime | None = (
            Sample.objects.order_by("-id").values_list("ended_at", flat=True).first()
        )
        self.wishes = operations.pending_operations(
            [replica for own in self.conditions for replica in own.replicas]
        )
        self.nodes: dict[str, nodes.Seen] = {}
        self.in_flight: dict[str, int] = {}
        self.has_redis = self.has_control_loop = False
        with suppress(RedisError):
            self._ask_redis()

    @property
    def samples_are_stale(self) -> bool:
        routed = [each.fleet.created_at for each in self.conditions if each.fleet.backend.metered_here]
        return (
            bool(routed) and self.at - max(min(routed), self.sampled_at or min(routed)) > SAMPLES_STALE_AFTER
        )

    def _ask_redis(self) -> None:
        redis = connect(settings.REDIS_URL)
        needed, self.nodes = heartbeat.read(redis), nodes.look(redis)
        routed = [each for each in self.conditions if each.fleet.backend.metered_here]
        self.in_flight = routing_table.in_flight(
            redis, [replica.id for each in routed for replica in each.replicas]
        )
        queued = routing_table.queues(redis, [each.fleet.id for each in routed])
        earlier = key_activity.earlier_queues(redis)
        for each in routed:
            each.queued, each.needed = queued[each.fleet.id], (needed or {}).get(each.fleet.id)
            each.in_flight = sum(self.in_flight[replica.id] for replica in each.replicas)
            if each.queued:
                each.earlier_queue = earlier.get(each.fleet.id)
                each.waited_s = per_second.longest_wait_s(redis, each.fleet.id)
        self.has_redis, self.has_control_loop = True, needed is not None
