"""The stand-in engine is the truth that benchmarks compare the site with."""

import random

import pytest

from benchmarks.router.upstreams.steps import Engine, Job, Scheduler

STEPS_OF_A_SECOND = {"alpha_ms": 1000, "beta_ms": 0, "gamma_ms": 0}


def run(engine, *sizes):
    scheduler, now = Scheduler(engine), 1
    jobs = [Job("", prompt, output, now) for prompt, output in sizes]
    for job in jobs:
        scheduler.add(job)
    while scheduler.running or scheduler.waiting:
        now += scheduler.begin_step(now)
        assert scheduler.used_blocks <= engine.blocks
        assert len(scheduler.running) <= engine.max_num_seqs
        scheduler.end_step(now)
    assert scheduler.used_blocks == 0
    return jobs


def test_a_step_takes_longer_with_each_computed_and_cached_token():
    (job,) = run(Engine(alpha_ms=10, beta_ms=1, gamma_ms=0.1), (100, 2))
    assert job.first_token_at == pytest.approx(1 + (10 + 100 + 10) / 1000)
    assert job.ended_at - job.first_token_at == pytest.approx((10 + 1 + 10.1) / 1000)


def test_requests_over_the_limit_wait_in_the_order_of_arrival():
    jobs = run(Engine(**STEPS_OF_A_SECOND, max_num_seqs=2), (1, 3), (1, 5), (1, 9), (1, 1))
    assert [job.waited_s for job in jobs] == [0, 0, 3, 5]


def test_a_long_prompt_is_read_in_chunks_while_others_go_on():
    short, long = run(Engine(**STEPS_OF_A_SECOND, max_num_batched_tokens=100), (1, 3), (290, 1))
    assert short.ended_at == long.first_token_at == 4


def test_a_full_cache_preempts_the_newest_request():
    old, new = run(Engine(**STEPS_OF_A_SECOND, kv_tokens=20, block_size=1), (8, 10), (8, 10))
    assert (old.preemptions, old.ended_at) == (0, 11)
    assert (new.preemptions, new.waited_s, new.preempted_s, new.ended_at) == (1, 0, 7, 18)


def test_every_request_completes_in_a_small_cache():
    chance = random.Random(0)
    sizes = [(chance.randint(1, 300), chance.randint(1, 200)) for _ in range(100)]
    jobs = run(Engine(kv_tokens=1024, max_num_batched_tokens=128), *sizes)
    assert all(job.is_complete for job in jobs)
    assert any(job.preemptions for job in jobs)
