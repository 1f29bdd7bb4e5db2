"""Tests the autoscaling rule against individual requests in simulated time."""

import math
import random
from dataclasses import astuple, replace
from statistics import fmean

import pytest

from serving.policy.scaling import IDLE_S, ScalerState, ScalingCause, ScalingConfig, ScalingMetrics, scale
from tests.support.simulated_fleet import simulate

CONFIG = ScalingConfig(floor=1, ceiling=20, queue_target_s=1, slots=8, cold_start_s=3)
# Requests a second that fill one replica.
ONE = 16
SEEDS = pytest.mark.parametrize("seed", range(4))


def half_a_second(rng, fullness):
    return 0.5


@SEEDS
def test_a_step_is_met_without_overshoot_and_the_count_settles_and_returns_to_the_floor(seed):
    run = simulate(CONFIG, [ONE // 2] * 60 + [4 * ONE] * 500 + [0] * 295, half_a_second, seed=seed)
    assert run.late_share(since=90) < 0.01
    assert max(run.counts) <= 7
    assert set(run.counts[260:560]) == {5}
    assert run.counts[-1] == 1


@SEEDS
def test_the_backlog_of_a_slow_start_causes_no_overshoot(seed):
    run = simulate(replace(CONFIG, cold_start_s=30), [3 * ONE] * 300, half_a_second, seed=seed)
    assert max(run.counts) <= 5
    assert run.late_share(since=150) < 0.01


@SEEDS
def test_replicas_that_slow_as_they_fill_do_not_make_the_count_swing(seed):
    run = simulate(CONFIG, [30] * 1500, lambda rng, fullness: 0.15 + 0.85 * fullness, seed=seed)
    assert run.changes(since=300) <= 3
    assert run.late_share(since=100) < 0.01


@pytest.mark.slow
def test_bursty_traffic_earns_a_margin_that_keeps_the_error_budget():
    shares = []
    for rng in map(random.Random, range(3)):
        rates = [rate for _ in range(900) for rate in [rng.uniform(1, 7) * ONE] * 4]
        shares.append(simulate(CONFIG, rates, half_a_second).late_share(since=600))
    assert fmean(shares) < 0.01


def count_after(rates, cold_start_s):
    config, state, count = replace(CONFIG, cold_start_s=cold_start_s), ScalerState(), 1
    for rate in rates:
        answers = {"answered": 60 * rate, "service_s": 30 * rate, "service_squares": 15 * rate}
        minute = {"seconds": 60, "arrived": 60 * rate, "admitted": 60 * rate, "busy_slot_s": 30 * rate}
        count = scale(config, count, ScalingMetrics(count, 0, rate // 2, 0, **minute, **answers), state).count
    return count


def test_headroom_is_kept_only_where_traffic_swings_and_starts_are_slow():
    flat, swinging = [8 * ONE] * 900, ([4 * ONE] * 15 + [12 * ONE] * 15) * 29 + [8 * ONE] * 30
    assert count_after(flat, 300) == count_after(flat, 1) == count_after(swinging, 1) == 9
    assert count_after(swinging, 300) >= 11


def test_a_fleet_wakes_for_long_requests_and_sleeps_again():
    run = simulate(replace(CONFIG, floor=0), [1] * 900 + [0] * 500, lambda rng, fullness: 100)
    assert run.late_share(since=300) < 0.01
    assert set(run.counts[-100:]) == {0}


def test_a_request_in_the_queue_wakes_a_fleet_which_stays_awake_until_it_is_counted():
    config, state = replace(CONFIG, floor=0), ScalerState(idle_s=3600)
    result = scale(config, 0, ScalingMetrics(0, 0, 0, queued=1), state)
    assert (result.count, result.cause) == (1, ScalingCause.WAKE)
    assert scale(config, 1, ScalingMetrics(1, 0, 0, 0, seconds=1), state).count == 1


def test_a_new_fleet_with_no_traffic_stays_asleep():
    assert set(simulate(replace(CONFIG, floor=0), [0] * 20, half_a_second).counts) == {0}


def test_a_scale_down_that_a_decision_forced_is_not_blamed_for_the_next_surge():
    state = ScalerState()
    assert (
        scale(replace(CONFIG, ceiling=2), 4, ScalingMetrics(4, 0, 0, 0), state).cause == ScalingCause.BOUNDS
    )
    traffic = {"seconds": 1, "arrived": 90, "admitted": 30, "late": 30, "busy_slot_s": 16}
    for _ in range(10):
        scale(CONFIG, 3, ScalingMetrics(2, 1, 16, 200, 5, **traffic), state)
    assert state.margin == 0


def test_missing_metrics_never_scale_down():
    state = ScalerState()
    assert {scale(CONFIG, 9, ScalingMetrics(9, 0, 0, 0), state).count for _ in range(1000)} == {9}


def test_nothing_is_started_for_clients_that_have_disconnected():
    state, busy = ScalerState(service_s=5, service_square=25, answers=100), {"seconds": 1, "busy_slot_s": 1}
    seen = [
        ScalingMetrics(1, 0, 8, 50, 0.5, arrived=50, **busy),
        ScalingMetrics(1, 0, 1, 0, arrived=-50, **busy),
    ]
    assert {
        scale(CONFIG, 1, each, state).count for each in seen + [ScalingMetrics(1, 0, 1, 0, **busy)] * 30
    } == {1}


def any_config(rng):
    floor, slots = rng.randrange(4), rng.choice([1, 8, 4096])
    ceiling = floor + rng.choice([0, 5, 996])
    return ScalingConfig(floor, ceiling, 10 ** rng.uniform(-3, 3.5), slots, 10 ** rng.uniform(-3, 3.8))


def any_metrics(rng):
    now = (rng.choice([0, round(10 ** rng.uniform(0, 5))]) for _ in range(5))
    metrics = ScalingMetrics(*now, *(rng.choice([0, 10 ** rng.uniform(-3, 6)]) for _ in range(8)))
    return replace(metrics, arrived=metrics.arrived * rng.choice([1, 1, 1, -1]))


@SEEDS
def test_the_rule_keeps_its_guarantees_whatever_the_metrics(seed):
    rng, state, count = random.Random(seed), ScalerState(), 0
    for _ in range(150):
        config = any_config(rng)
        for metrics in (any_metrics(rng) for _ in range(20)):
            result = scale(config, count, metrics, state)
            assert config.floor <= result.count <= config.ceiling
            assert (result.cause == ScalingCause.NONE) == (result.count == count)
            assert all(map(math.isfinite, (result.demand_slots, *astuple(state))))
            if metrics.queued and config.ceiling:
                assert result.count >= 1
            if not metrics.seconds or (metrics.queued and metrics.waited_s > config.queue_target_s):
                assert result.count >= min(count, config.ceiling)
            count = result.count
        assert (
            scale(config, count, ScalingMetrics(count, 0, 0, 0, seconds=IDLE_S), state).count == config.floor
        )


@SEEDS
def test_steady_traffic_is_given_room_for_its_work_and_more_traffic_never_less(seed):
    rng = random.Random(seed)
    rates, cold_start_s = sorted(rng.sample(range(2, 18 * ONE), 12)), 10 ** rng.uniform(-1, 3)
    counts = [count_after([rate] * 60, cold_start_s) for rate in rates]
    assert counts == sorted(counts)
    assert all(count * ONE > rate for count, rate in zip(counts, rates, strict=True))
