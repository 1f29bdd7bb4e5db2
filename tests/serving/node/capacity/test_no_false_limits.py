"""Servers whose figures look like a queue, and are none; or whose queue is not this site's."""

import random
from collections import deque
from types import SimpleNamespace

import pytest

from benchmarks.router.upstreams.steps import Engine, Job, Scheduler
from serving.node.capacity.engine_stats import EngineStats
from serving.node.capacity.estimator import CapacityEstimator
from serving.node.health.passive import RouterView
from serving.protocol.capacity import Limit
from serving.protocol.health_reports import LatencySample
from serving.protocol.replica_limits import ReplicaLoad
from serving.router.health import engine_waits
from serving.router.health.latency import LatencyEstimator

TICK_S = 0.25


def serve_without_limit(
    estimator, first_token_s, *, stream, slots=None, rate=0, clients=0, seconds=300, seed=0
):
    """Returns the queue time of each request, on a silent server whose times do not depend on its load."""
    chance, estimates = random.Random(seed), LatencyEstimator()
    request = SimpleNamespace(stream=stream, prompt_tokens=200)
    ticket = SimpleNamespace(cached_tokens=0)
    queue, running, waits_s, newest_begun_at = deque(), [], [], 0
    next_at = 0 if rate else seconds
    for now in (tick * TICK_S for tick in range(1, round(seconds / TICK_S))):
        while next_at <= now or len(queue) + len(running) < clients:
            queue.append(min(now, next_at))
            next_at += chance.expovariate(rate) if rate else 0
        for each in sorted(running, key=lambda each: each.begins_at):
            if stream and each.first_token_at is None and now >= each.begins_at:
                passed = engine_waits.was_passed(each, newest_begun_at)
                estimates.add_start(now - each.started_at, was_passed=passed)
                estimates.add_prefill(request, now - each.started_at, each.concurrency)
                each.first_token_at, newest_begun_at = now, max(newest_begun_at, each.started_at)
        shows_queue, ended = (
            stream and estimates.starts_in_order,
            [e for e in running if now >= e.begins_at + 2],
        )
        samples = [LatencySample(now - e.started_at, 200, 100, e.concurrency, 0, shows_queue) for e in ended]
        running = [each for each in running if now < each.begins_at + 2]
        while queue and len(running) < estimator.open.slots:
            waits_s.append(now - queue.popleft())
            times = {"started_at": now, "begins_at": now + first_token_s(chance), "first_token_at": None}
            running.append(
                SimpleNamespace(request=request, ticket=ticket, concurrency=len(running) + 1, **times)
            )
        pending = [each for each in running if each.first_token_at is None]
        overdue = [each for each in pending if engine_waits.is_overdue(each, estimates, newest_begun_at, now)]
        times = ([each.started_at for each in group] for group in (pending, overdue))
        view = RouterView(len(running), *times, len(samples), samples)
        estimator.update(ReplicaLoad(now, len(running), 0, len(queue)), view, EngineStats(""), slots)
        waits_s[-1:] = [each + estimator.waiting * TICK_S for each in waits_s[-1:]]
    return waits_s


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("stream", [True, False])
def test_reasoning_of_any_length_before_the_first_token_is_no_queue(stream, seed):
    estimator = CapacityEstimator(64, Limit.SETTING)
    waits_s = serve_without_limit(
        estimator, lambda chance: chance.lognormvariate(1, 1), stream=stream, slots=64, rate=2, seed=seed
    )
    assert (estimator.limit, max(waits_s) < 1) == (Limit.SETTING, True)


@pytest.mark.parametrize("earlier", [Limit.UNKNOWN, Limit.CONCURRENCY, Limit.THROUGHPUT])
@pytest.mark.parametrize("stream", [True, False])
def test_slots_open_for_every_client_whatever_was_learned_before(stream, earlier):
    estimator = CapacityEstimator(2, earlier)
    serve_without_limit(estimator, lambda chance: chance.uniform(5, 20), stream=stream, clients=60)
    assert (estimator.limit, estimator.open.slots >= 60) == (Limit.UNKNOWN, True)


def serve_in_sequences(choices, clients, others=0, slots=None):
    """Returns the estimator, and the mean requests that it took for waiting, on an engine of 32 sequences."""
    chance, scheduler = random.Random(0), Scheduler(Engine(max_num_seqs=32))
    estimator = CapacityEstimator(slots or 8, Limit.SETTING if slots else Limit.UNKNOWN)
    now, held, foreign, waiting = 1.0, {}, [], []

    def submit(count):
        tokens = chance.randint(60, 180)
        jobs = [Job("", 100, tokens, now) for _ in range(count)]
        for job in jobs:
            scheduler.add(job)
        return jobs

    while now < 60:
        foreign = [job for job in foreign if job.ended_at is None]
        while len(foreign) < others:
            foreign += submit(1)
        before, held = len(held), {at: jobs for at, jobs in held.items() if jobs[-1].ended_at is None}
        ended = before - len(held)
        while len(held) < min(clients, estimator.open.slots):
            held[now + 1e-6 * len(held)] = submit(choices)
        now += scheduler.begin_step(now)
        scheduler.end_step(now)
        view = RouterView(len(held), list(held), ended=ended, extra_sequences=(choices - 1) * len(held))
        stats = EngineStats("vLLM", running=len(scheduler.running), waiting=len(scheduler.waiting))
        estimator.update(ReplicaLoad(now, len(held), 0, clients - len(held)), view, stats, slots)
        waiting += [estimator.waiting] * (now > 40)
    return estimator, sum(waiting) / len(waiting)


def test_slots_are_requests_although_the_engine_counts_their_choices():
    estimator, waiting = serve_in_sequences(choices=4, clients=30)
    assert (estimator.slots, waiting < 1) == (8, True)


def test_a_request_does_not_wait_for_its_own_choices():
    assert serve_in_sequences(choices=64, clients=1)[1] == 0


def test_on_a_shared_server_only_the_sites_part_of_the_queue_counts_and_it_keeps_its_slots():
    estimator, waiting = serve_in_sequences(choices=1, clients=8, others=40, slots=8)
    # A third of the 48 requests wait.
    assert (estimator.limit, estimator.open.slots, waiting) == (Limit.SETTING, 8, pytest.approx(8 / 3, abs=1))


def test_an_engines_stated_limit_is_divided_among_a_requests_inputs():
    estimator = CapacityEstimator(8, Limit.UNKNOWN)
    for second in range(30):
        view = RouterView(2, extra_sequences=14)
        estimator.update(ReplicaLoad(second, 2, 0, 0), view, EngineStats("vLLM", 16, 0, 32), None)
    assert (estimator.slots, estimator.limit, estimator.open.slots) == (4, Limit.CONCURRENCY, 4)
