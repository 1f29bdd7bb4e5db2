import random
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fleetops.errors import Refusal
from fleetops.fleets.decisions import decide
from fleetops.fleets.proposals import Proposal
from fleetops.sizing.models import CheckedDecision
from fleetops.sizing.traffic import store
from fleetops.sizing.traffic.imports import import_traffic, withdraw
from fleetops.sizing.traffic.trace import Gauge, Requests, Trace
from tests.support.traffic import DAY, backdate, midnight, rates

START, STEP, STEPS = datetime(2025, 3, 1, tzinfo=UTC), timedelta(minutes=10), 24


def known(fleet):
    """Its counts and its ready replicas, step by step."""
    traces = [store.load(fleet, START + at * STEP, START + (at + 1) * STEP) for at in range(STEPS)]
    return np.array([[each.counts[0], each.gauge(Gauge.READY)[0]] for each in traces]).T.round(6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_any_history_leaves_the_overlay_of_what_was_not_withdrawn(admin, make_observed, seed):
    fleet, rng, layers = make_observed(), random.Random(seed), []
    for turn in range(14):
        first, last = sorted(rng.sample(range(STEPS + 1), 2))
        left = [(n, values) for n, values in layers if n and not np.isnan(values[:, first:last]).all()]
        if left and rng.random() < 0.45:
            number, values = rng.choice(left)
            first, last = (first, last) if rng.random() < 0.5 else (0, STEPS)
            withdraw(admin, fleet, number, "Wrong.", since=START + first * STEP, until=START + last * STEP)
            values[:, first:last] = np.nan
        else:
            values = np.full((2, STEPS), np.nan)
            values[rng.choice([0, 1, slice(2)]), first:last] = turn + 1
            trace = Trace(START.timestamp(), 600, values[0].copy(), gauges={Gauge.READY: values[1].copy()})
            if rng.random() < 0.3:
                store.store(fleet, trace)
                layers.append((None, values))
            else:
                layers.append((import_traffic(admin, fleet, trace).number, values))
        expected = np.full((2, STEPS), np.nan)
        for _, values in layers:
            expected = np.where(np.isnan(values), expected, values)
        assert_array_equal(known(fleet), expected)


def test_the_sample_of_single_requests_comes_back_too(admin, fleet):
    def log(tokens):
        arrived_s, unknown = np.arange(0, 3600, 10.0), np.full(360, np.nan)
        single = Requests(arrived_s, np.full(360, tokens), unknown, unknown, unknown)
        return replace(rates([0.1] * 6, start=START), requests=single)

    import_traffic(admin, fleet, log(1.0))
    before = bytes(fleet.traffic.imported().get().packed)
    import_traffic(admin, fleet, log(2.0))
    withdraw(admin, fleet, 2, "Half.", until=START + 3 * STEP)
    assert store.load(fleet, START, START + DAY).requests.prompt_tokens.tolist() == [1] * 180 + [2] * 180
    withdraw(admin, fleet, 2, "The rest.")
    assert bytes(fleet.traffic.imported().get().packed) == before


def test_what_a_poll_confirmed_stays(admin, fleet):
    import_traffic(admin, fleet, rates([1] * 6, start=START))
    store.store(fleet, rates([1] * 3, start=START))
    withdraw(admin, fleet, 1, "Wrong.")
    assert store.extent(fleet) == (START, START + 3 * STEP)


def test_a_withdrawal_that_would_do_nothing_is_refused(admin, fleet):
    import_traffic(admin, fleet, rates([1, np.nan, 1], start=START))
    for number, why, times, fault in (
        (2, "Wrong.", {}, "has no import 2"),
        (10**30, "Wrong.", {}, "has no import 1"),
        (1, " ", {}, "reason is empty"),
        (1, "Wrong.", {"since": START + DAY}, "no traffic in that time"),
        (1, "Wrong.", {"since": START + STEP, "until": START + 2 * STEP}, "no traffic in that time"),
        (1, "Wrong.", {"since": START + STEP, "until": START}, "must be later"),
    ):
        with pytest.raises(Refusal, match=fault):
            withdraw(admin, fleet, number, why, **times)
    withdraw(admin, fleet, 1, "Wrong.")
    with pytest.raises(Refusal, match="already withdrawn"):
        withdraw(admin, fleet, 1, "Wrong.")


def test_a_change_marks_the_checks_of_the_decisions_that_it_may_bear_on(admin, make_observed):
    def outdated():
        found = list(CheckedDecision.objects.order_by("decision").values_list("outdated", flat=True))
        CheckedDecision.objects.update(outdated=False)
        return found

    fleet, trace = make_observed(), rates([1] * 144, start=midnight(5))
    for days_ago in (7.1, 7, 4.1, 4):
        backdate(decision := decide(admin, fleet, Proposal(1, f"{days_ago} days ago.")), midnight(days_ago))
        CheckedDecision.objects.create(decision=decision)
    import_traffic(admin, fleet, trace)
    assert outdated() == [False, True, True, False]
    store.store(fleet, rates([1], start=midnight(5)))
    assert outdated() == [False] * 4
    store.store(fleet, rates([2], start=midnight(5)))
    assert outdated() == [False, True, False, False]
    withdraw(admin, fleet, 1, "Wrong.")
    assert outdated() == [False, False, True, False]


def test_a_new_poll_drops_the_earlier_polls_gauges_and_keeps_the_imported(admin, make_observed):
    def stored():
        trace = store.load(fleet, START, START + 2 * STEP)
        return {name: np.nan_to_num(values).round(6).tolist() for name, values in trace.series.items()}

    fleet = make_observed()
    store.replace_polled(fleet, rates([1, 1], 600, START, slots=8))
    number = import_traffic(admin, fleet, rates([1, 1], 600, START, ttft=3)).number
    store.replace_polled(fleet, rates([2, np.nan], 600, START))
    assert stored() == {"counts": [1200, 600], "slots": [0, 8], "ttft": [3, 3]}
    withdraw(admin, fleet, number, "Wrong.")
    assert stored() == {"counts": [1200, 600], "slots": [0, 8]}
