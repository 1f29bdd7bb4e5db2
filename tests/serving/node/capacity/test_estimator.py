"""What is learned of simulated engines whose true limits are known."""

from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.router.upstreams.steps import Engine
from serving.node.capacity.engine_stats import EngineStats
from serving.node.capacity.estimator import CapacityEstimator
from serving.node.health.passive import RouterView
from serving.protocol.capacity import Limit
from serving.protocol.health_reports import LatencySample
from serving.protocol.replica_limits import Limits, ReplicaLoad
from tests.support.simulated_replica import SimulatedReplica


def learned(replica):
    return replica.estimator.slots, replica.estimator.limit


def mean_wait_s(jobs):
    return fmean(job.waited_s + job.preempted_s for job in jobs)


@pytest.mark.parametrize("slots", [None, 240])
@pytest.mark.parametrize("reports", [True, False])
@pytest.mark.parametrize("limit", [1, 4, 20])
def test_a_limit_on_concurrency_is_found_and_then_little_waits_inside(limit, reports, slots):
    replica = SimulatedReplica(Engine(max_num_seqs=limit), reports=reports, slots=slots)
    replica.run(25, clients=3 * limit + 3)
    assert learned(replica) == (limit, Limit.CONCURRENCY)
    assert mean_wait_s(replica.run(20, clients=3 * limit + 3)) < 0.2


@pytest.mark.parametrize("slots", [None, 240])
@pytest.mark.parametrize("limit", [1, 4, 8])
def test_unstreamed_answers_show_about_where_a_silent_server_is_full(limit, slots):
    replica = SimulatedReplica(Engine(max_num_seqs=limit), reports=False, streams=False, slots=slots)
    replica.run(20, rate=0.2 * limit)
    replica.run(60, clients=4 * limit + 4)
    assert learned(replica) == (pytest.approx(limit, rel=0.25), Limit.THROUGHPUT)


@pytest.mark.parametrize(("reports", "streams"), [(True, True), (False, True), (False, False)])
def test_a_server_with_room_is_not_held_back_and_its_limit_stays_unknown(reports, streams):
    replica = SimulatedReplica(Engine(), reports=reports, streams=streams)
    replica.run(15, clients=40)
    assert replica.estimator.open.slots >= 40
    assert (replica.estimator.limit, replica.estimator.waiting) == (Limit.UNKNOWN, 0)


def test_stated_slots_are_an_upper_bound():
    replica = SimulatedReplica(Engine(), slots=5)
    replica.run(10, clients=40)
    assert (*learned(replica), len(replica.scheduler.running)) == (5, Limit.SETTING, pytest.approx(5, abs=1))
    assert replica.estimator.open.slots == 5


@pytest.mark.parametrize("reports", [True, False])
def test_a_limit_that_has_risen_is_found_again(reports):
    replica = SimulatedReplica(Engine(max_num_seqs=2), reports=reports)
    replica.run(15, clients=20)
    replica.scheduler.engine = Engine(max_num_seqs=8)
    replica.run(45, clients=20)
    assert learned(replica) == (8, Limit.CONCURRENCY)


@pytest.mark.parametrize("size_error", [0.5, 1, 8])
def test_the_kv_cache_is_kept_nearly_full_however_wrong_the_routers_count_of_tokens(size_error):
    """A shared system prompt makes the count far too high, and dense text too low."""
    replica = SimulatedReplica(Engine(kv_tokens=4000), size_error=size_error)
    traffic = {"clients": 40, "prompt": 400, "output": 50, "spread": 0.2}
    replica.run(40, **traffic)
    served = replica.run(20, **traffic)
    # About 9 fit, and each takes just over a second.
    assert learned(replica) == (pytest.approx(9, abs=1), Limit.KV_CACHE)
    assert len(served) > 0.85 * 20 * 9 / 1.1
    assert mean_wait_s(served) < 0.3


@pytest.mark.parametrize("max_running", [None, 256])
def test_a_silent_engines_full_kv_cache_is_noticed_whatever_limit_it_was_started_with(max_running):
    replica = SimulatedReplica(Engine(kv_tokens=3840), reports=False, slots=240)
    replica.max_running = max_running
    replica.run(15, rate=2, prompt=400, output=80)
    replica.run(10, rate=10, prompt=400, output=80)
    assert replica.estimator.slots == pytest.approx(8, abs=2)
    assert replica.estimator.open.slots < 20


def test_an_engine_that_cannot_keep_up_with_prompts_is_limited_by_throughput():
    replica = SimulatedReplica(Engine(beta_ms=0.1))
    traffic = {"clients": 60, "prompt": 3000, "output": 40}
    replica.run(40, **traffic)
    assert learned(replica) == (pytest.approx(26, rel=0.2), Limit.THROUGHPUT)
    assert mean_wait_s(replica.run(30, **traffic)) < 2


def test_one_burst_of_long_prompts_sets_no_limit():
    replica = SimulatedReplica(Engine(beta_ms=0.1))
    replica.run(0.01, clients=30, prompt=3000, output=200)
    replica.run(4)
    assert replica.estimator.waiting > 10
    replica.run(20)
    assert (replica.estimator.limit, replica.estimator.open.slots) == (Limit.UNKNOWN, 256)


def test_a_stated_limit_applies_before_any_request_and_a_cache_that_must_not_fill_is_never_overcommitted():
    estimator = CapacityEstimator(240, Limit.SETTING)
    stats = EngineStats("llama.cpp", max_running=4, kv_tokens=1000, fails_when_full=True)
    estimator.update(ReplicaLoad(1, 0, 0, 0), RouterView(), stats, 240)
    assert (estimator.slots, estimator.limit, estimator.open) == (4, Limit.CONCURRENCY, Limits(4, 950, True))
    for second in range(2, 10):
        roomy = replace(stats, running=1, kv_usage=0.1)
        estimator.update(ReplicaLoad(second, 1, 900, 5), RouterView(1, ended=1), roomy, 240)
    assert (estimator.slots, estimator.limit, estimator.open) == (1, Limit.KV_CACHE, Limits(4, 950, True))


def test_a_cache_that_may_be_split_is_budgeted_once_it_has_overflowed_and_less_if_it_does_again():
    estimator, budgets = CapacityEstimator(8, Limit.UNKNOWN), []
    stats = EngineStats(
        "llama.cpp", max_running=4, kv_tokens=1000, fails_when_full=True, kv_may_be_split=True
    )
    for at, overflowed in ((10, False), (11, True), (20, False), (30, True), (31, True)):
        estimator.update(ReplicaLoad(at, 0, 0, 0), RouterView(overflowed=overflowed), stats, None)
        budgets.append(estimator.open.tokens)
    assert budgets == [0, 950, 950, 808, 808]


def test_a_new_replica_starts_from_the_limit_of_an_earlier_one():
    estimator = CapacityEstimator(3, Limit.CONCURRENCY)
    estimator.update(ReplicaLoad(1, 0, 0, 0), RouterView(), EngineStats("vLLM", running=0, waiting=0), None)
    assert (estimator.slots, estimator.limit, estimator.open.slots) == (3, Limit.CONCURRENCY, 3)


def test_quick_answers_set_no_limit_since_their_time_is_the_routers():
    estimator = CapacityEstimator(64, Limit.SETTING)
    for second in range(1, 20):
        samples = [LatencySample(0.0003 * each, 10, 1, each, shows_queue=False) for each in range(1, 65)]
        estimator.update(ReplicaLoad(second, 64, 0, 9), RouterView(samples=samples), EngineStats(""), 64)
    assert (estimator.limit, estimator.open.slots) == (Limit.SETTING, 64)
