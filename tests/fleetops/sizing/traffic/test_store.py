import tracemalloc
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fleetops.sizing.advice.fleet_inputs import inputs_for
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.traffic import store as store_module
from fleetops.sizing.traffic.hours import SAMPLE_SIZE
from fleetops.sizing.traffic.store import extent, load, store
from fleetops.sizing.traffic.trace import Gauge, Requests, Trace
from tests.support.traffic import measure, midnight

NOON = datetime(2025, 3, 1, 12, tzinfo=UTC)
NAN = np.nan


def at(seconds):
    return NOON + timedelta(seconds=seconds)


def trace(step_s, counts, after_s=0, **gauges):
    named = {Gauge[name.upper()]: np.array(values, float) for name, values in gauges.items()}
    return Trace(NOON.timestamp() + after_s, step_s, np.array(counts, float), gauges=named)


def log_of(requests, tokens, after_s, span_s):
    unknown = np.full(requests, NAN)
    arrived_s = np.linspace(0, span_s, requests, endpoint=False)
    single = Requests(arrived_s, np.full(requests, float(tokens)), unknown, unknown, unknown)
    return Trace(NOON.timestamp() + after_s, 1, np.bincount(arrived_s.astype(int)) * 1.0, requests=single)


def peak_megabytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def test_what_is_stored_comes_back_with_its_gaps_and_its_step(fleet):
    assert extent(fleet) is None
    store(fleet, trace(1800, [7, NAN, 0, 11], ready=[2, 2, NAN, 3]))
    back = load(fleet, at(-1800), at(9000))
    assert (back.start, back.step_s, back.complete) == (at(-1800).timestamp(), 1800, False)
    assert_array_equal(back.counts, [NAN, 7, NAN, 0, 11, NAN])
    assert_array_equal(back.gauges[Gauge.READY], [NAN, 2, 2, NAN, 3, NAN])
    assert extent(fleet) == (NOON, at(7200))
    assert load(fleet, at(86400), at(90000)).known_s == load(fleet, NOON, NOON).span_s == 0


def test_storing_twice_changes_nothing_and_says_what_was_there(fleet):
    log = log_of(9000, 50, 1800, 3000)
    first, second = store(fleet, log), store(fleet, log)
    assert (first.changed, first.replaced_s, first.known_s) == (True, {}, {"counts": 3000})
    assert (second.changed, second.replaced_s, second.replaced_requests) == (False, {"counts": 3000}, 9000)
    assert load(fleet, NOON, at(7200)).total == 9000


def test_each_series_is_replaced_only_where_the_new_one_knows(fleet):
    store(fleet, trace(60, [1, 2, 3], ready=[1, 1, 1]))
    store(fleet, trace(60, [NAN, 20, NAN], ready=[NAN, NAN, 5], queued=[4, 4, 4]))
    back = load(fleet, NOON, at(180))
    assert_array_equal([back.counts, *back.gauges.values()], [[1, 20, 3], [1, 1, 5], [4, 4, 4]])


@pytest.mark.parametrize(
    ("step_s", "after_s"), [(0.1, 0), (0.25, 0.4), (7.5, 3599.3), (1 / 3, 1), (5400, 17)]
)
def test_any_step_keeps_its_total_to_within_a_step(fleet, step_s, after_s):
    odd = trace(step_s, np.random.default_rng(1).poisson(9, int(11000 / step_s)), after_s)
    store(fleet, odd)
    back = load(fleet, NOON, at(6 * 3600))
    assert (back.total, back.span_s) == (pytest.approx(odd.total, abs=odd.counts.mean() / 2), 6 * 3600)
    first, last = extent(fleet)
    assert 0 <= (last - first).total_seconds() - odd.span_s < 2


def test_figures_for_a_request_are_averaged_by_requests_and_the_others_by_time(fleet):
    store(fleet, trace(30, [1, 9], ready=[1, 3], latency=[10, 20]))
    store(fleet, trace(60, [5], 60))
    back = load(fleet, NOON, at(120))
    assert_allclose([back.gauges[Gauge.READY], back.gauges[Gauge.LATENCY]], [[2, NAN], [19, NAN]])


def test_a_cold_start_in_a_coarse_step_stays_one(fleet):
    store(fleet, trace(1, np.ones(14400)))
    store(fleet, trace(7200, [NAN, NAN], cold_start=[NAN, 70]))
    starts = load(fleet, NOON, at(14400)).gauges[Gauge.COLD_START]
    assert starts[~np.isnan(starts)].tolist() == [70]


def test_hourly_counts_in_a_zone_half_an_hour_off_leave_no_step_half_empty(fleet):
    store(fleet, trace(3600, [10, 10]))
    assert_array_equal(load(fleet, at(-1800), at(9000)).counts, [NAN, 5, 5, 5, 5, NAN])


def test_an_hours_sample_is_bounded_and_fair_to_both_of_its_sources(fleet):
    store(fleet, log_of(9000, 1, 0, 1800))
    store(fleet, log_of(3000, 2, 1800, 1800))
    sample = load(fleet, NOON, at(3600)).requests
    assert len(sample) == SAMPLE_SIZE
    assert sample.prompt_tokens.mean() == pytest.approx(1.25, abs=0.06)
    assert (np.diff(sample.arrived_s) >= 0).all()
    assert set(load(fleet, at(1800), at(3600)).requests.prompt_tokens) == {2}


def test_what_another_writer_stores_meanwhile_is_kept(fleet, monkeypatch):
    merge = store_module._merge

    def merge_after_another(*arguments):
        monkeypatch.undo()
        store(fleet, trace(60, [5], 60))
        return merge(*arguments)

    monkeypatch.setattr(store_module, "_merge", merge_after_another)
    store(fleet, trace(60, [1]))
    assert load(fleet, NOON, at(120)).counts.tolist() == [1, 5]


def test_a_long_time_is_loaded_in_the_memory_of_its_steps(fleet):
    store(fleet, trace(600, [1] * 6, ready=[2] * 6, latency=[3] * 6))
    assert peak_megabytes(lambda: load(fleet, NOON, at(100 * 86400))) < 10


def test_advice_on_more_cycles_than_there_are_takes_no_memory_for_the_rest(make_fleet):
    fleet = make_fleet("chat", cycle_s=7 * 86400)
    measure(fleet, midnight(1), [1] * 60)
    assert peak_megabytes(lambda: inputs_for(fleet, AdviceOptions(cycles=35), midnight(0))) < 100
