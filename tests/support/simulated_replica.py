"""The real capacity estimator, in front of a simulated engine and a simulated router. No clock, no I/O."""

import random
from collections import deque
from itertools import count

from benchmarks.router.upstreams.steps import Job, Scheduler
from serving.node.capacity.engine_stats import EngineStats
from serving.node.capacity.estimator import CapacityEstimator
from serving.node.health.passive import RouterView
from serving.protocol.capacity import ASSUMED_SLOTS, Limit
from serving.protocol.health_reports import LatencySample
from serving.protocol.replica_limits import ReplicaLoad

POLL_S = 0.25


class SimulatedReplica:
    def __init__(self, engine, *, reports=True, streams=True, slots=None, seed=0, size_error=1):
        """`size_error` is the router's estimate of a request's tokens, over the truth."""
        self.scheduler = Scheduler(engine)
        self.estimator = CapacityEstimator(slots or ASSUMED_SLOTS, Limit.SETTING if slots else Limit.UNKNOWN)
        self.max_running = None
        self.now = self._polled_at = 1.0
        self._reports, self._streams, self._slots, self._size_error = reports, streams, slots, size_error
        self._random, self._names = random.Random(seed), count()
        self._queue, self._ended, self._concurrency = deque(), [], {}
        self._poll()

    def run(self, seconds, *, clients=0, rate=0, prompt=200, output=60, spread=0.5):
        """Serves a closed loop of `clients`, or Poisson arrivals. Returns the requests that ended."""
        until, done, scheduler = self.now + seconds, [], self.scheduler
        next_at = self.now + self._random.expovariate(rate) if rate else until
        while self.now < until:
            while next_at <= self.now or len(self._queue) + len(self._concurrency) < clients:
                sizes = (
                    round(each * self._random.uniform(1 - spread, 1 + spread)) for each in (prompt, output)
                )
                self._queue.append(Job(str(next(self._names)), *sizes, self.now))
                next_at += self._random.expovariate(rate) if rate else 0
            self._admit()
            self.now += scheduler.begin_step(self.now)
            for job in scheduler.end_step(self.now):
                if job.is_complete:
                    seconds = self.now - job.arrived_at
                    sizes = job.prompt_tokens, job.output_tokens
                    self._ended.append(
                        LatencySample(seconds, *sizes, self._concurrency.pop(job), 0, self._streams)
                    )
                    done.append(job)
            if self.now - self._polled_at >= POLL_S:
                self._admit()
                self._poll()
        return done

    def _tokens(self, jobs):
        return round(self._size_error * sum(job.prompt_tokens + job.output_tokens for job in jobs))

    def _admit(self):
        limits, held = self.estimator.open, self._concurrency
        while self._queue and len(held) < limits.slots:
            if held and limits.tokens and self._tokens([*held, self._queue[0]]) > limits.tokens:
                return
            job = self._queue.popleft()
            job.arrived_at, held[job] = self.now + 1e-6 * len(held), len(held) + 1
            self.scheduler.add(job)

    def _poll(self):
        scheduler, held, self._polled_at = self.scheduler, self._concurrency, self.now
        pending = [job.arrived_at for job in held if not self._streams or job.first_token_at is None]
        overdue = [at for at in pending if self._streams and self.now - at > 0.35]
        view = RouterView(len(held), pending, overdue, len(self._ended), self._ended)
        self._ended, stats = [], EngineStats("", max_running=self.max_running)
        if self._reports:
            stats = EngineStats(
                "vLLM",
                running=len(scheduler.running),
                # A request that came during the last step is not yet in the engine's gauges.
                waiting=sum(job.arrived_at < self.now for job in scheduler.waiting),
                kv_tokens=scheduler.engine.kv_tokens,
                kv_usage=scheduler.used_blocks / scheduler.engine.blocks,
                preemptions=scheduler.preemptions,
            )
        load = ReplicaLoad(self.now, len(held), self._tokens(held), len(self._queue))
        self.estimator.update(load, view, stats, self._slots)
