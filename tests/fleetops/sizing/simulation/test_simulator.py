import math
from dataclasses import replace

import numpy as np
import pytest

from fleetops.sizing.performance.replica_model import ReplicaModel
from fleetops.sizing.simulation.fleet_model import FleetModel, Size
from fleetops.sizing.simulation.result import Column
from fleetops.sizing.simulation.simulator import Simulator
from fleetops.sizing.simulation.workload import Workload
from fleetops.sizing.traffic.trace import Gauge, Requests, Trace
from tests.support.traffic import rates, swell

# A request takes a second for each output token.
BY_TOKEN = ReplicaModel(0, 0, 1, 0, 1)
CHAT = ReplicaModel(0, 0, 0.02, 0, 200, ((1, 1), (16, 1.5)))


def log(times_s, works_s, span_s):
    unknown = np.full(len(times_s), np.nan)
    requests = Requests(np.array(times_s, float), unknown, np.array(works_s, float), unknown, unknown)
    counts = np.bincount(requests.arrived_s.astype(int), minlength=span_s) * 1.0
    return Trace(0, 1, counts, dated=False, requests=requests, complete=True)


def run(trace, size, model=BY_TOKEN, slots=1, cold_start_s=5, target_s=1, every_request=None, **limits):
    fleet = FleetModel(model, slots, (cold_start_s,), target_s, **limits)
    return Simulator(fleet, Workload(trace, model), every_request=every_request).run(size)


def poisson(rate, span_s, seed):
    rng = np.random.default_rng(seed)
    times_s = np.sort(rng.uniform(0, span_s, rng.poisson(rate * span_s)))
    return log(times_s, rng.exponential(1, len(times_s)), span_s)


def erlang_c(servers, load):
    queued = load**servers / math.factorial(servers) * servers / (servers - load)
    return queued / (queued + sum(load**n / math.factorial(n) for n in range(servers)))


def agrees(result, column, expected):
    """Within four standard errors, from the means of twenty long batches."""
    amounts, requests = (np.array_split(result[each], 20) for each in (column, Column.ADMITTED))
    means = np.array([a.sum() / n.sum() for a, n in zip(amounts, requests, strict=True)])
    error = means.std(ddof=1) / math.sqrt(len(means))
    assert error < 0.06 * expected
    return abs(means.mean() - expected) < 4 * error


@pytest.mark.slow
@pytest.mark.parametrize(("replicas", "slots", "load"), [(1, 1, 0.7), (3, 2, 4.5), (2, 16, 28)])
def test_mmc_agrees_with_erlang_c(replicas, slots, load):
    servers, target_s = replicas * slots, 0.1
    result = run(
        poisson(load, round(300_000 / load), 1), Size(replicas, replicas), slots=slots, target_s=target_s
    )
    waiting = erlang_c(servers, load)
    assert agrees(result, Column.LATE, waiting * math.exp(-(servers - load) * target_s))
    assert agrees(result, Column.QUEUE_S, waiting / (servers - load))
    assert result.ratio(Column.BUSY_SLOT_S, Column.SECONDS) == pytest.approx(load, rel=0.01)


def test_a_replica_that_gains_nothing_by_batching_is_processor_sharing():
    sharing = replace(BY_TOKEN, slowdown=((1, 1), (2, 2)))
    result = run(poisson(0.6, 200_000, 2), Size(1, 1), sharing, slots=100)
    assert agrees(result, Column.SERVICE_S, 1 / (1 - 0.6))


def test_a_second_request_slows_the_first_only_while_it_runs():
    # Alone for 1 s; both at half speed until the second ends at 3 s; then the 2 s that are left.
    result = run(log([0, 1], [4, 1], 10), Size(1, 1), replace(BY_TOKEN, slowdown=((1, 1), (2, 2))), slots=2)
    assert result.total(Column.SERVICE_S) == pytest.approx(5 + 2)


def test_a_full_queue_and_a_long_wait_refuse_requests_which_are_late():
    burst = log([0, 0.1, 0.2, 0.3], [10] * 4, 60)
    by_limit, by_wait = run(burst, Size(1, 1), queue_limit=1), run(burst, Size(1, 1), max_wait_s=15)
    assert [each.total(Column.REFUSED) for each in (by_limit, by_wait)] == [2, 2]
    assert by_limit.within == by_wait.within == 0.25


def test_requests_still_waiting_at_the_end_are_late():
    assert run(log([0, 1], [100, 1], 10), Size(1, 1)).within == 0.5


def test_a_fleet_at_zero_pays_for_a_cold_start_and_returns_to_zero():
    result = run(log([1000], [1], 3000), Size(0, 3), cold_start_s=30)
    assert result.total(Column.LAUNCHES) == 1
    assert 30 <= result.total(Column.QUEUE_S) <= 33
    assert result.total(Column.REPLICA_S) - result.total(Column.READY_S) == 30
    assert result.total(Column.REPLICA_S) < 400


def test_a_gap_is_left_out_and_is_not_zero_traffic():
    result = run(rates([4, np.nan, np.nan, 4]), Size(0, 9), CHAT, slots=16, cold_start_s=70)
    assert result.total(Column.SECONDS) == 1200
    assert result.min_replicas > 0
    assert result.longest_wait_s < 10


def test_the_same_seed_gives_the_same_run():
    trace, fleet = rates(swell(1, 9, 12), 120), FleetModel(CHAT, 16, (20, 40), 1)
    one, again, other = (
        Simulator(fleet, Workload(trace, CHAT, seed=seed)).run(Size(1, 9)) for seed in (0, 0, 1)
    )
    assert (one.sums == again.sums).all()
    assert (one.sums != other.sums).any()


@pytest.mark.slow
@pytest.mark.parametrize("size", [Size(20, 20), Size(17, 17), Size(1, 40)], ids=str)
def test_sampled_windows_agree_with_simulating_every_request(size, monkeypatch):
    monkeypatch.setattr("fleetops.sizing.simulation.windows.REQUEST_BUDGET", 100_000)
    trace = rates(swell(10, 50, 240), 60)
    whole, windowed = (
        run(trace, size, CHAT, 16, 70, every_request=each, max_wait_s=120) for each in (True, False)
    )
    assert 0 < windowed.simulated < trace.total / 2
    assert windowed.replica_hours == pytest.approx(whole.replica_hours, rel=0.05)
    assert windowed.within == pytest.approx(whole.within, abs=0.03)
    assert windowed.latency_s == pytest.approx(whole.latency_s, rel=0.09)


@pytest.mark.parametrize("scale", [0.3, 1, 4])
@pytest.mark.parametrize("trace", [poisson(5, 4000, 3), rates([5] * 40, 100)], ids=["log", "rates"])
def test_scaled_traffic_is_as_random_as_before(trace, scale):
    times_s = np.array([at for at, _ in Workload(trace, BY_TOKEN, scale=scale).stream(0, 4000)][:-1])
    counts = np.bincount(times_s.astype(int))
    assert (np.diff(times_s) >= 0).all()
    assert counts.mean() == pytest.approx(5 * scale, rel=0.05)
    assert counts.var() == pytest.approx(5 * scale, rel=0.15)


@pytest.mark.parametrize(("scale", "error"), [(1, 1e-9), (3, 0.1)])
def test_a_sample_of_requests_runs_long_where_the_mean_tokens_say_so(scale, error):
    sample = log(np.arange(100) * 9, np.tile([1, 3], 50), 900).requests
    output = np.repeat([2.0, 6.0, np.nan], 300)
    gauges = {Gauge.PROMPT_TOKENS: np.zeros(900), Gauge.OUTPUT_TOKENS: output}
    trace = Trace(0, 1, np.full(900, 10.0), dated=False, requests=sample, gauges=gauges)
    workload = Workload(trace, BY_TOKEN, scale=scale)
    usual, long, unknown = (
        np.array(list(workload.stream(since_s, since_s + 200))[:-1])[:, 1] for since_s in (50, 350, 650)
    )
    assert (usual.mean(), long.mean()) == pytest.approx((2, 6), rel=error)
    assert unknown.mean() == pytest.approx(2, rel=0.1)
    assert long.std() / long.mean() == pytest.approx(0.5, rel=0.2)
