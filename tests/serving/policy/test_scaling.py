"""The rule, against single requests in simulated time."""

import math
import random
from dataclasses import astuple, replace
from statistics import fmean

import pytest

from serving.policy.scaling import IDLE_S, ScalerState, ScalingCause, ScalingConfig, ScalingMetrics, scale
from tests.support.simulated_fleet import simulate

PROMISE = ScalingConfig(floor=1, ceiling=20, queue_target_s=1, slots=8, cold_start_s=3)
# Requests a second that fill one replica.
ONE = 16
SEEDS = pytest.mark.parametrize("seed", range(4))


def half_a_second(chance, fullness):
    return 0.5


@SEEDS
def test_a_step_is_met_without_overshoot_and_the_count_settles_and_returns_to_the_floor(seed):
    run = simulate(PROMISE, [ONE // 2] * 60 + [4 * ONE] * 500 + [0] * 295, half_a_second, seed=seed)
    assert run.late_share(since=90) < 0.01
    assert max(run.counts) <= 7
    assert set(run.counts[260:560]) == {5}
    assert run.counts[-1] == 1


@SEEDS
def test_the_backlog_of_a_slow_start_causes_no_overshoot(seed):
    run = simulate(replace(PROMISE, cold_start_s=30), [3 * ONE] * 300, half_a_second, seed=seed)
    assert max(run.counts) <= 5
    assert run.late_share(since=150) < 0.01


@SEEDS
def test_replicas_that_slow_as_they_fill_do_not_make_the_count_swing(seed):
    run = simulate(PROMISE, [30] * 1500, lambda chance, fullness: 0.15 + 0.85 * fullness, seed=seed)
    assert run.changes(since=300) <= 3
    assert run.late_share(since=100) < 0.01


def test_bursty_traffic_earns_a_margin_that_keeps_the_promise():
    shares = []
    for chance in map(random.Random, range(3)):
        rates = [rate for _ in range(900) for rate in [chance.uniform(1, 7) * ONE] * 4]
        shares.append(simulate(PROMISE, rates, half_a_second).late_share(since=600))
    assert fmean(shares) < 0.01


def count_after(rates, cold_start_s):
    promise, memory, count = replace(PROMISE, cold_start_s=cold_start_s), ScalerState(), 1
    for rate in rates:
        answers = {"answered": 60 * rate, "service_s": 30 * rate, "service_squares": 15 * rate}
        minute = {"seconds": 60, "arrived": 60 * rate, "admitted": 60 * rate, "busy_slot_s": 30 * rate}
        count = scale(
            promise, count, ScalingMetrics(count, 0, rate // 2, 0, **minute, **answers), memory
        ).count
    return count


def test_headroom_is_kept_only_where_traffic_swings_and_starts_are_slow():
    flat, swinging = [8 * ONE] * 900, ([4 * ONE] * 15 + [12 * ONE] * 15) * 29 + [8 * ONE] * 30
    assert count_after(flat, 300) == count_after(flat, 1) == count_after(swinging, 1) == 9
    assert count_after(swinging, 300) >= 11


def test_a_fleet_wakes_for_long_requests_and_sleeps_again():
    run = simulate(replace(PROMISE, floor=0), [1] * 900 + [0] * 500, lambda chance, fullness: 100)
    assert run.late_share(since=300) < 0.01
    assert set(run.counts[-100:]) == {0}


def test_a_request_in_the_queue_wakes_a_fleet_which_stays_awake_until_it_is_counted():
    promise, memory = replace(PROMISE, floor=0), ScalerState(idle_s=3600)
    verdict = scale(promise, 0, ScalingMetrics(0, 0, 0, queued=1), memory)
    assert (verdict.count, verdict.cause) == (1, ScalingCause.WAKE)
    assert scale(promise, 1, ScalingMetrics(1, 0, 0, 0, seconds=1), memory).count == 1


def test_a_new_fleet_with_no_traffic_stays_asleep():
    assert set(simulate(replace(PROMISE, floor=0), [0] * 20, half_a_second).counts) == {0}


def test_a_fall_that_a_decision_forced_is_not_blamed_for_the_next_surge():
    memory = ScalerState()
    assert (
        scale(replace(PROMISE, ceiling=2), 4, ScalingMetrics(4, 0, 0, 0), memory).cause == ScalingCause.BOUNDS
    )
    traffic = {"seconds": 1, "arrived": 90, "admitted": 30, "late": 30, "busy_slot_s": 16}
    for _ in range(10):
        scale(PROMISE, 3, ScalingMetrics(2, 1, 16, 200, 5, **traffic), memory)
    assert memory.margin == 0


def test_missing_readings_never_scale_down():
    memory = ScalerState()
    assert {scale(PROMISE, 9, ScalingMetrics(9, 0, 0, 0), memory).count for _ in range(1000)} == {9}


def test_nothing_is_started_for_callers_who_have_left():
    memory, busy = ScalerState(service_s=5, service_square=25, answers=100), {"seconds": 1, "busy_slot_s": 1}
    seen = [
        ScalingMetrics(1, 0, 8, 50, 0.5, arrived=50, **busy),
        ScalingMetrics(1, 0, 1, 0, arrived=-50, **busy),
    ]
    assert {
        scale(PROMISE, 1, each, memory).count for each in seen + [ScalingMetrics(1, 0, 1, 0, **busy)] * 30
    } == {1}


def any_promise(chance):
    floor, slots = chance.randrange(4), chance.choice([1, 8, 4096])
    ceiling = floor + chance.choice([0, 5, 996])
    return ScalingConfig(floor, ceiling, 10 ** chance.uniform(-3, 3.5), slots, 10 ** chance.uniform(-3, 3.8))


def any_readings(chance):
    now = (chance.choice([0, round(10 ** chance.uniform(0, 5))]) for _ in range(5))
    readings = ScalingMetrics(*now, *(chance.choice([0, 10 ** chance.uniform(-3, 6)]) for _ in range(8)))
    return replace(readings, arrived=readings.arrived * chance.choice([1, 1, 1, -1]))


@SEEDS
def test_the_rule_keeps_its_guarantees_whatever_the_readings(seed):
    chance, memory, count = random.Random(seed), ScalerState(), 0
    for _ in range(150):
        promise = any_promise(chance)
        for readings in (any_readings(chance) for _ in range(20)):
            verdict = scale(promise, count, readings, memory)
            assert promise.floor <= verdict.count <= promise.ceiling
            assert (verdict.cause == ScalingCause.NONE) == (verdict.count == count)
            assert all(map(math.isfinite, (verdict.demand_slots, *astuple(memory))))
            if readings.queued and promise.ceiling:
                assert verdict.count >= 1
            if not readings.seconds or (readings.queued and readings.waited_s > promise.queue_target_s):
                assert verdict.count >= min(count, promise.ceiling)
            count = verdict.count
        assert (
            scale(promise, count, ScalingMetrics(count, 0, 0, 0, seconds=IDLE_S), memory).count
            == promise.floor
        )


@SEEDS
def test_steady_traffic_is_given_room_for_its_work_and_more_traffic_never_less(seed):
    chance = random.Random(seed)
    rates, cold_start_s = sorted(chance.sample(range(2, 18 * ONE), 12)), 10 ** chance.uniform(-1, 3)
    counts = [count_after([rate] * 60, cold_start_s) for rate in rates]
    assert counts == sorted(counts)
    assert all(count * ONE > rate for count, rate in zip(counts, rates, strict=True))
