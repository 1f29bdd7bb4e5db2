"""A queue that requests may have left unmeasured marks all that is built on the traffic."""

from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone

from fleetops.record.figures import LOWER_BOUND
from fleetops.sizing.advice import messages
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.advice.runs import create_run
from fleetops.sizing.outcomes.findings import finding_for, period_of
from fleetops.sizing.shapes.figures import demand_is_in_requests
from fleetops.sizing.shapes.publisher import publish_shapes
from fleetops.sizing.traffic import capacity
from fleetops.sizing.traffic.activity import activity_of
from fleetops.sizing.traffic.history import trace_of
from fleetops.sizing.traffic.store import store
from tests.support.traffic import DAY, measure, midnight, rates

QUEUED = [0] * 108 + [30] * 36


@pytest.mark.parametrize(("gauges", "percent"), [({}, 25), ({"lower_bound": 0}, None)])
def test_a_shape_says_for_how_long_its_demand_is_a_lower_bound(make_observed, client, gauges, percent):
    fleet = make_observed()
    store(fleet, rates([4] * 144, 600, midnight(2), ready=1, service_time=2, queued=QUEUED, **gauges))
    publish_shapes(fleet, midnight(1) + DAY / 2)
    entry = fleet.shapes.get().entry
    assert {each["name"]: each["value"] for each in entry.content["figures"]}.get(LOWER_BOUND) == percent
    assert ("Demand is a lower bound" if percent else "each retry counted") in entry.content["text"]
    assert ("to at least 1 replica" in client.get(f"/entries/{entry.seq}/").text) == bool(percent)
    assert ("Its demand is a lower bound" in client.get("/fleets/seen/").text) == bool(percent)


def test_advice_and_the_decision_that_adopts_it_say_that_more_may_be_needed(make_observed):
    fleet = make_observed(cycle_s=3600)
    store(fleet, rates([1] * 60, 60, timezone.now() - timedelta(hours=1), service_time=2, queued=5))
    advice = create_run(fleet, AdviceOptions())
    assert messages.LOWER_BOUND in messages.sentence(advice)
    assert messages.LOWER_BOUND in messages.proposal(advice, advice.choice).why


@pytest.mark.parametrize(("stuck", "verdict"), [(0, "right"), (20, "unclear")])
def test_an_outcome_does_not_call_the_target_kept_if_a_queue_stood_unserved(make_observed, stuck, verdict):
    fleet = make_observed(cycle_s=3600)
    period = period_of(fleet, decision := fleet.decision_in_force())
    served = np.arange(60) >= stuck
    late = np.where(served, 0, np.nan)
    store(fleet, rates(served * 5, 60, period.begins, ready=2, queued=9, late_share=late))
    finding = finding_for(fleet, decision, period)
    assert finding.result.verdict == verdict
    assert LOWER_BOUND in str(finding.details["figures"])


def test_nothing_is_signed_in_replicas_or_replayed_while_capacity_is_unknown(make_observed):
    fleet = make_observed(slots=None, cycle_s=3600)
    period = period_of(fleet, decision := fleet.decision_in_force())
    hours = rates([5] * 180, 60, period.begins - timedelta(hours=2), ready=2, service_time=2, late_share=0)
    store(fleet, hours)
    details = finding_for(fleet, decision, period).details
    assert [each["name"] for each in details["charts"][0]["series"]] == ["Replicas"]
    publish_shapes(fleet, period.ends)
    shape = fleet.shapes.latest("began_at").entry.content
    assert {"replicas", "% of capacity"}.isdisjoint(each["unit"] for each in shape["figures"])
    assert "capacity is not known" in shape["text"]


def test_the_mark_stays_on_traffic_that_fills_the_routers_gaps(fleet):
    store(fleet, rates([4] * 144, 600, midnight(2), queued=QUEUED))
    measure(fleet, midnight(2), [1] * 10)
    assert trace_of(fleet, midnight(2), midnight(1)).lower_bound_share == 0.25


@pytest.mark.parametrize(("stated", "otherwise"), [(None, np.nan), (64, 64)])
def test_capacity_is_the_nearest_figure_until_the_replicas_run_more(make_observed, stated, otherwise):
    fleet, gap = make_observed(slots=stated), np.nan
    running, slots = [2, 8, 16, 2, 60, 2], [gap, 4, 8, gap, gap, gap]
    trace = rates([1] * 6, 14400, midnight(2), ready=2, running=running, slots=slots, service_time=2)
    store(fleet, trace)
    activity = activity_of(fleet, midnight(2), midnight(1), 14400)
    np.testing.assert_equal(activity.slots, [4, 4, 8, 8, otherwise, otherwise])
    # In replicas, the peak would be missing.
    assert demand_is_in_requests(activity) == (stated is None)
    assert [capacity.latest(trace.between(0, 14400 * steps), 5) for steps in (1, 2, 6)] == [5, 4, 0]


def test_a_dashboard_opens_on_the_latest_traffic_however_old(make_observed, admin, client):
    store(make_observed(), rates([4] * 144, 600, midnight(9)))
    client.force_login(admin)
    assert not client.get("/dashboard/seen/").context["charts"][0].panel.is_empty
    assert client.get("/dashboard/seen/?range=1h").context["charts"][0].panel.is_empty
