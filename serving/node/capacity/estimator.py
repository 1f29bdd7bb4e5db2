"""Combines what a replica's engine reports, and what the routers see of it, into its capacity. No I/O."""

import math
from dataclasses import replace

from serving.node.capacity.concurrency import ConcurrencyLearner, LimitTest
from serving.node.capacity.engine_stats import EngineStats
from serving.node.capacity.kv_budget import KvBudget
from serving.node.capacity.observation import Observation
from serving.node.capacity.throughput import MIN_SAMPLES, ThroughputCurve
from serving.node.health.passive import RouterView
from serving.protocol.capacity import ASSUMED_SLOTS, Limit
from serving.protocol.messages import MAX_SLOTS
from serving.protocol.replica_limits import EngineQueue, Limits, ReplicaLoad

# What an engine that reports its own queue gets at first. Too many are noticed within a second.
REPORTING_ENGINE_SLOTS = 256
# A late first token may have other causes, so a limit is inferred only after this many waits that fit it.
INFERRED_REFILLS = 3
# How many overdue streams suggest a queue, with more in flight than have ever run at once, and with fewer.
FEW_OVERDUE, MANY_OVERDUE = 2, 4
# An estimate that moves by less than this share is not reported, so that the routing table stays put.
NOISE = 0.1


class CapacityEstimator:
    """`slots` and `limit` say what the replica can take. `open` is what it may be given now."""

    def __init__(self, slots: int, limit: Limit) -> None:
        """It starts from what was learned earlier, of this replica or of one like it."""
        self.slots, self.limit = slots, limit
        self.open = Limits(slots)
        self.waiting = 0
        self.queue: EngineQueue | None = None
        self._earlier = {limit: slots}
        self._concurrency = ConcurrencyLearner(
            self._earlier.get(Limit.CONCURRENCY), self._earlier.get(Limit.THROUGHPUT)
        )
        self._curve, self._test = ThroughputCurve(), LimitTest()
        self._budget: KvBudget | None = None
        self._preemptions: int | None = None
        self._no_queue_at = 0.0

    def update(self, load: ReplicaLoad, view: RouterView, stats: EngineStats, max_slots: int | None) -> None:
        """`max_slots` is the fleet's setting. A server that reports nothing has empty `stats`."""
        learner, is_reported = self._concurrency, stats.running is not None and stats.waiting is not None
        if stats.max_running:
            learner.limit = stats.max_running
        elif not is_reported:
            self._curve.add(view.samples)
        seen = self._observe(load, view, stats)
        learner.update(seen)
        # Waits that were only deduced from a limit are no evidence of one.
        if is_reported or not (learner.limit or self._flat_from):
            learner.study(seen, refills_needed=1 if is_reported else INFERRED_REFILLS)
        if stats.kv_tokens != (self._budget and self._budget.kv_tokens):
            fits = self._earlier.get(Limit.KV_CACHE)
            preempts = not stats.fails_when_full
            self._budget = (
                KvBudget(stats.kv_tokens, may_overcommit=preempts, fits=fits) if stats.kv_tokens else None
            )
        if self._budget:
            self._budget.update(seen, has_free_slots=seen.in_flight < self.open.slots)
        # Room to grow into, so that the limit can be found and the autoscaler does not act before then.
        initial = REPORTING_ENGINE_SLOTS if is_reported else ASSUMED_SLOTS
        guess = min(MAX_SLOTS, max(initial, 2 * learner.peak.value, 2 * self._curve.tried))
        self._set_slots(stats, max_slots, guess)
        tokens = round(self._budget.tokens) if self._budget else 0
        self.open = Limits(self._open_slots(seen, stats, max_slots, guess), tokens, stats.fails_when_full)
        self._set_queue(seen, view, is_reported)

    @property
    def _flat_from(self) -> int | None:
        """The limit that unstreamed answers show. Streams that ran at once overrule it."""
        return self._curve.limit and max(self._curve.limit, self._concurrency.peak.value)

    def _observe(self, load: ReplicaLoad, view: RouterView, stats: EngineStats) -> Observation:
        earlier, self._preemptions = self._preemptions, stats.preemptions
        preempted = earlier is not None and (stats.preemptions or 0) > earlier
        seen = Observation(*load, 0, 0, view.ended, preempted, stats.kv_usage)
        if stats.running is not None and stats.waiting is not None:
            return replace(seen, running=stats.running, waiting=stats.waiting)
        learner, generating = self._concurrency, view.in_flight - len(view.pending)
        if limit := learner.limit or self._flat_from:
            # An unstreamed request shows neither that it runs nor that it waits.
            waiting = max(0, min(len(view.pending), view.in_flight - limit))
            return replace(seen, running=stats.running or generating, waiting=waiting)
        is_plausible = learner.saturated_at or len(view.overdue) >= (
            FEW_OVERDUE if view.in_flight > learner.peak.value else MANY_OVERDUE
        )
        if not (view.overdue and is_plausible):
            return replace(seen, running=generating)
        # Behind an overdue stream, all the later requests wait too.
        first = min(view.overdue)
        waiting = sum(at >= first for at in view.pending)
        return replace(seen, running=view.in_flight - waiting, waiting=waiting)

    def _set_slots(self, stats: EngineStats, max_slots: int | None, guess: int) -> None:
        learner, flat_from = self._concurrency, self._flat_from
        limits = {
            Limit.SETTING: max_slots,
            Limit.CONCURRENCY: stats.max_running or learner.limit,
            Limit.THROUGHPUT: flat_from or learner.saturated_at,
        }
        if not any(limits.values()):
            limits[Limit.UNKNOWN] = guess
        if self._budget and (fits := self._budget.fits):
            is_known = self._budget.has_been_full or Limit.UNKNOWN not in limits
            limits[Limit.KV_CACHE if is_known else Limit.UNKNOWN] = fits if is_known else min(fits, guess)
        limit, slots = min(((kind, n) for kind, n in limits.items() if n), key=lambda each: each[1])
        is_exact = limit in (Limit.SETTING, Limit.CONCURRENCY)
        if is_exact or limit != self.limit or abs(slots - self.slots) > NOISE * self.slots:
            self.limit, self.slots = limit, min(slots, MAX_SLOTS)

    def _open_slots(self, seen: Observation, stats: EngineStats, max_slots: int | None, guess: int) -> int:
        learner, flat_from, held_to = self._concurrency, self._flat_from, self._concurrency.held_to
        if stats.max_running:
            most = stats.max_running
        elif learner.limit:
            most = learner.limit + self._test.is_running(seen, learner.limit, 1)
        elif flat_from:
            is_testing = self._test.is_running(seen, flat_from, 2 * flat_from + MIN_SAMPLES)
            # The curve needs new points on both sides.
            tested = math.ceil(0.7 * flat_from) if self._test.finished % 2 else 2 * flat_from
            most, held_to = tested if is_testing else flat_from, None
        elif learner.saturated_at:
            most = 2 * learner.saturated_at
        else:
            most = guess if self._curve.has_had_limit else max_slots or guess
        return min(most, held_to or most, max_slots or MAX_SLOTS)

    def _set_queue(self, seen: Observation, view: RouterView, is_reported: bool) -> None:
        learner = self._concurrency
        is_certain = is_reported or learner.limit or learner.saturated_at or self._flat_from
        newest = sorted(view.pending)[-seen.waiting :] if learner.has_backlog and is_certain else []
        self.waiting = len(newest)
        # An inferred wait is noticed late, so it counts from the request's start.
        if is_reported and not seen.waiting:
            self._no_queue_at = seen.at
        self.queue = EngineQueue(newest[0], self._no_queue_at, seen.at) if newest else None
