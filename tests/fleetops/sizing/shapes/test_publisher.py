from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from django.utils import timezone

from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.sizing.models import Prometheus
from fleetops.sizing.shapes import planner
from fleetops.sizing.shapes.publisher import publish_shapes
from fleetops.sizing.traffic import history
from fleetops.sizing.traffic.activity import activity_of
from fleetops.sizing.traffic.store import store
from fleetops.sizing.traffic.trace import Requests
from tests.support.traffic import DAY, backdate, measure, midnight, rates


def noon():
    """Not a constant: a run may pass midnight."""
    return midnight(1) + DAY / 2


def published(fleet, now=None):
    publish_shapes(fleet, now or noon())
    return [each.entry.content for each in fleet.shapes.order_by("began_at")]


def figures(body):
    return {each["name"]: each["value"] for each in body["figures"]}


def series(body, title, name):
    chart = next(each for each in body["charts"] if each["title"] == title)
    return next(each["values"] for each in chart["series"] if each["name"] == name)


@pytest.mark.slow
def test_a_saturated_fleet_shows_the_demand_that_it_refused(fleet):
    backdate(fleet.decision_in_force(), midnight(3))
    # Two replicas of eight slots serve 8 requests a second.
    measure(fleet, midnight(2), [2] * 720 + [4] * 540 + [16] * 180)
    (body,) = published(fleet)
    assert figures(body) == {
        "Peak of demand": 4,
        "Plateau of demand": 1,
        "Trough of demand": 0.5,
        "Mean utilization": 43.8,
        "Peak utilization": 100,
        "Idle": 27,
        "Requests within the target": 77.77,
        "Time with late requests": 12.5,
        "Share of requests' time spent queueing": 0,
        "Time covered": 100,
    }
    assert series(body, "Utilization and demand", "Demand")[-1] == 200
    assert body["cites"] == [fleet.configuration_id, fleet.decision_in_force().entry_id]


def test_a_gap_is_no_trough(fleet):
    measure(fleet, midnight(2), [4] * 360 + [None] * 720 + [4] * 360)
    (body,) = published(fleet)
    assert series(body, "Demand and replicas", "Demand") == [1] * 12 + [None] * 24 + [1] * 12
    assert [figures(body)[name] for name in ("Trough of demand", "Time covered", "Idle")] == [1, 50, 12]


def test_missed_cycles_are_caught_up_once_and_an_unknown_one_has_no_shape(fleet):
    for days_ago in (6, 5, 3, 1):
        measure(fleet, midnight(days_ago), [1] * 60)
    assert len(published(fleet, midnight(5) + DAY / 2)) == 1
    assert len(published(fleet)) == 3
    assert [each["window"]["from"][:10] for each in published(fleet)] == [
        f"{midnight(days_ago):%F}" for days_ago in (6, 5, 3)
    ]


def test_a_cycle_that_fails_blocks_no_later_one_and_is_tried_again(fleet, monkeypatch):
    def fail_on_the_first(fleet, since, *rest):
        if since == midnight(3):
            raise ZeroDivisionError
        return activity_of(fleet, since, *rest)

    for days_ago in (3, 2):
        measure(fleet, midnight(days_ago), [1] * 60)
    with monkeypatch.context() as patch:
        patch.setattr(planner, "activity_of", fail_on_the_first)
        with pytest.raises(ZeroDivisionError):
            published(fleet)
    assert fleet.shapes.get().began_at == midnight(2)
    assert len(published(fleet)) == 2


@pytest.mark.slow
def test_a_change_of_time_zone_publishes_no_time_twice(admin, fleet):
    measure(fleet, midnight(4), [1] * 1440 * 2)
    published(fleet, midnight(3) + DAY / 2)
    configure(admin, fleet, FleetSettings(time_zone="Asia/Tokyo"))
    first, *later = published(fleet)
    assert later
    assert all(each["window"]["from"] >= first["window"]["until"] for each in later)


@pytest.mark.parametrize(("day", "points"), [((3, 28, 23), 46), ((10, 24, 22), 50)])
def test_days_of_23_and_25_hours(make_fleet, day, points):
    fleet, begins = make_fleet("chat", time_zone="Europe/Berlin"), datetime(2026, *day, tzinfo=UTC)
    measure(fleet, begins, [4] * points * 30)
    (body,) = published(fleet, begins + 2 * DAY)
    times = body["charts"][0]["x"]
    assert (len(times), times[0], times[-1]) == (points, "00:00", "23:30")
    assert [figures(body)[name] for name in ("Time covered", "Idle")] == [100, points / 2]


@pytest.mark.parametrize(
    ("level", "public", "volume"), [("lessons", 1, 0), ("full", 1, 1), ("private", 0, 0)]
)
def test_a_shape_contains_what_the_level_publishes(make_fleet, level, public, volume):
    fleet = make_fleet("chat", level=level)
    measure(fleet, midnight(2), [3] * 1440)
    (body,) = published(fleet)
    assert fleet.shapes.get().entry.body.public == public
    assert ("Requests" in figures(body)) == ("requests a minute" in str(body)) == volume


def test_the_first_imported_counts_are_relative_to_their_own_peak_and_a_part_of_a_day_waits(make_observed):
    fleet = make_observed()
    store(fleet, rates([1] * 72 + [4] * 72 + [8] * 144 + [8] * 20, start=datetime(2024, 5, 14, tzinfo=UTC)))
    first, second = published(fleet, timezone.now())
    assert [figures(each)["Trough of demand"] for each in (first, second)] == [25, 100]
    assert first["figures"][0]["unit"] == "% of its own peak"
    assert {each["source"] for each in first["figures"]} == {"imported"}
    assert figures(first).keys() == {
        "Peak of demand",
        "Plateau of demand",
        "Trough of demand",
        "Time covered",
    }


def test_imported_gauges_give_the_whole_shape(make_observed):
    fleet = make_observed()
    late = np.repeat([0, 0.1], 72)
    store(fleet, rates([2] * 144, start=midnight(2), ready=2, running=4, queue_time=0.5, late_share=late))
    found = figures(published(fleet)[0])
    assert (found["Peak of demand"], found["Mean utilization"]) == (0.5, 25)
    assert (found["Requests within the target"], found["Share of requests' time spent queueing"]) == (95, 20)


def test_a_backfill_is_waited_for(make_observed):
    fleet = make_observed()
    store(fleet, rates([1] * 200, start=midnight(4)))
    Prometheus.objects.create(fleet=fleet, url="http://127.0.0.1:1", polled_until=midnight(3) + DAY / 2)
    assert len(published(fleet)) == 1


def test_a_change_of_slots_does_not_change_the_replicas_that_ran_before_it(admin, fleet):
    measure(fleet, midnight(2), [4] * 1440)
    configure(admin, fleet, FleetSettings(slots=16))
    (body,) = published(fleet)
    assert set(series(body, "Demand and replicas", "Ready")) == {2}
    assert [figures(body)[name] for name in ("Peak of demand", "Mean utilization", "Idle")] == [1, 50, 24]


@pytest.mark.slow
def test_replicas_are_not_idle_while_no_router_counts(fleet):
    measure(fleet, midnight(2), [4] * 720 + [0] * 720)
    fleet.traffic.measured().filter(started_at__gte=midnight(2) + DAY / 2).delete()
    (body,) = published(fleet)
    assert series(body, "Utilization and demand", "Utilization") == [50] * 24 + [None] * 24
    assert [figures(body)[name] for name in ("Time covered", "Mean utilization", "Idle")] == [50, 50, 12]


def test_a_log_whose_requests_are_sampled_keeps_its_utilization(make_observed):
    fleet = make_observed()
    counts = np.random.default_rng(0).poisson(1, 86400)
    arrived_s = np.repeat(np.arange(86400.0), counts)
    unknown = arrived_s * np.nan
    logged = Requests(arrived_s, unknown, unknown, np.full(len(arrived_s), 8.0), unknown)
    store(fleet, replace(rates(counts, 1, midnight(2), ready=2), requests=logged))
    assert figures(published(fleet)[0])["Mean utilization"] == pytest.approx(50, abs=1)


def test_time_with_no_request_has_no_late_request(make_observed):
    fleet = make_observed()
    late = [1] * 36 + [np.nan] * 108
    store(fleet, rates([1] * 36 + [0] * 108, start=midnight(2), late_share=late))
    assert figures(published(fleet)[0])["Time with late requests"] == 25


@pytest.mark.parametrize("minutes", [7, 59])
def test_counts_that_begin_off_the_hour_have_no_trough_there(make_observed, minutes):
    fleet = make_observed()
    store(fleet, rates([1] * 24, 3600, midnight(3) + timedelta(minutes=minutes)))
    assert figures(published(fleet)[0])["Trough of demand"] == 100


@pytest.mark.slow
def test_the_traffic_of_published_cycles_is_not_listed_again(fleet, monkeypatch):
    measure(fleet, midnight(4), [1] * 1440 * 3)
    published(fleet)
    listed, spans = [], history.spans_with_traffic
    monkeypatch.setattr(history, "spans_with_traffic", lambda *given: listed.extend(spans(*given)) or [])
    published(fleet)
    assert not listed


def test_a_bursts_late_requests_count_though_they_end_after_the_last_has_arrived(make_observed):
    fleet, quiet = make_observed(cycle_s=3600), 50
    # 1,200 arrive in a minute, and 16 slots answer 120 a minute. A server reports each wait at its end.
    gauges = {
        "queued": [*range(1140, 0, -120)] + [0] * quiet,
        "running": [16] * 10 + [0] * quiet,
        "service_time": [8] * 10 + [np.nan] * quiet,
        "late_share": [0.5] + [1] * 9 + [np.nan] * quiet,
    }
    store(fleet, rates([20] + [0] * 59, 60, midnight(2), ready=2, **gauges))
    assert figures(published(fleet)[0])["Requests within the target"] == 5


@pytest.mark.slow
def test_a_second_import_of_a_long_past_also_gets_only_its_latest_shapes(make_observed):
    fleet = make_observed(cycle_s=3600)
    store(fleet, rates([1] * 6, start=midnight(9)))
    assert len(published(fleet)) == 1
    store(fleet, rates([1] * 144 * 3, start=midnight(6)))
    assert len(published(fleet)) == 1 + 35
