import numpy as np
import pytest

from fleetops.sizing.performance.fitting import fit_replica_model, timings_of
from fleetops.sizing.performance.replica_model import ReplicaModel
from fleetops.sizing.traffic.trace import Requests, Trace
from tests.support.traffic import rates, swell

TRUE = ReplicaModel(0, 1 / 5000, 0.02, 0, 0, ((1, 1), (2, 1.1)))


def timed(load, count=4000):
    """The concurrency at a request's start is only a noisy measure of its mean concurrency."""
    rng = np.random.default_rng(0)
    usual = np.interp(np.arange(count), np.linspace(0, count, len(load)), load)
    prompt, output = rng.uniform(100, 8000, count), rng.uniform(10, 300, count)
    service_s = TRUE.alone_s(prompt, output) * TRUE.slowdown_at(usual) * rng.normal(1, 0.05, count)
    requests = Requests(np.arange(count) * 1.0, prompt, output, service_s, 1.0 + rng.poisson(usual - 1))
    return Trace(0, 1, np.ones(count), requests=requests)


def test_token_times_and_slowdown_are_recovered_from_noisy_company():
    model = fit_replica_model(timings_of(timed(swell(1.5, 12))), 16)
    assert model.prompt_token_s == pytest.approx(TRUE.prompt_token_s, rel=0.1)
    assert model.output_token_s == pytest.approx(TRUE.output_token_s, rel=0.1)
    assert model.slowdown_at(np.array([16])) == pytest.approx(2.5, rel=0.08)
    assert not model.assumptions


def test_a_fleet_that_was_never_full_says_that_its_slowdown_is_assumed():
    assert "straight line" in fit_replica_model(timings_of(timed(swell(1, 3))), 64).assumptions[0]
    assert "Each further request" in fit_replica_model(timings_of(timed([1, 1])), 64).assumptions[0]


def test_a_profile_supplies_the_slowdown():
    model = fit_replica_model(timings_of(timed([4, 4])), 16, TRUE)
    assert model.slowdown == TRUE.slowdown
    assert model.output_token_s == pytest.approx(TRUE.output_token_s, rel=0.05)


def test_means_by_step_are_enough():
    concurrency = swell(2, 12)
    service_s = 3 * TRUE.slowdown_at(concurrency)
    trace = rates(
        (4 * concurrency - 1) / service_s, ready=4, running=4 * concurrency - 1, service_time=service_s
    )
    model = fit_replica_model(timings_of(trace), 16)
    assert (model.typical_s, model.slowdown[1][1]) == pytest.approx((3, 1.1), rel=0.01)


def test_running_requests_alone_give_the_time_by_littles_law():
    assert fit_replica_model(timings_of(rates([5] * 9, running=15)), 16).typical_s == pytest.approx(3)
    assert timings_of(rates([5] * 9)) is None
