"""Decisions with --from and --until."""

import json
from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.fleets.controller.autoscaler import Autoscaler
from fleetops.thread.export.writer import export
from tests.support.commands import run


@pytest.fixture
def at(monkeypatch):
    """Moves the clock to so many minutes from the test's start."""
    start = timezone.now()
    return lambda minutes: monkeypatch.setattr(timezone, "now", lambda: start + timedelta(minutes=minutes))


def sizes(fleet, at, *minutes):
    return [at(each) or fleet.decision_in_force().floor for each in minutes]


def test_a_launch_holds_for_its_time_though_the_baseline_changes_before_it(fleet, at):
    assert "until" in run("decide chat --fixed 3 --from 1h --until 30m --why Launch")
    run("decide chat --fixed 1 --why Quiet")
    assert sizes(fleet, at, 59, 61, 89, 91) == [1, 3, 3, 1]


def test_a_decision_during_a_temporary_one_ends_it_unless_it_is_temporary_too(fleet, at):
    run("decide chat --fixed 3 --until 1h --why Incident")
    at(10)
    run("decide chat --fixed 0 --until 10m --why Pause")
    assert sizes(fleet, at, 11, 21) == [0, 3]
    run("decide chat --fixed 1 --why Over")
    assert sizes(fleet, at, 22, 61) == [1, 1]


def test_a_scheduled_decision_is_pointed_out_until_it_is_cancelled(fleet, at, client, redis):
    run("decide chat --fixed 3 --from 1h --why Growth")
    assert "Entry 4 is still to come" in run("decide chat --fixed 1 --why Quiet")
    assert json.loads(run("status --json"))["fleets"][0]["scheduled"][0]["decision"] == 4
    assert "to come" not in run("decide chat --fixed 1 --cancel 4 --why Postponed")
    assert ("Upcoming" in client.get("/").text, "It cancels" in client.get("/entries/6/").text) == (
        False,
        True,
    )
    assert sizes(fleet, at, 61) == [1]


def test_status_and_the_dashboard_list_returns_and_the_time_that_a_size_really_ends(
    admin, fleet, client, redis
):
    run("decide chat --fixed 3 --until 2h --why Launch")
    run("decide chat --fixed 1 --from 1h --until 3h --why Maintenance")
    [shown] = json.loads(run("status --json"))["fleets"]
    assert [each["decision"] for each in shown["to_come"]] == [5, 3]
    assert shown["until"] == shown["to_come"][0]["begins"]
    client.force_login(admin)
    assert "Upcoming: back to 2 from" in client.get("/dashboard/chat/").text


def test_a_scheduled_decision_is_replaced_by_another_for_the_same_time(fleet, at, redis):
    time = (timezone.now() + timedelta(hours=1)).strftime("%Y-%m-%dT%H:%MZ")
    for size in (3, 2):
        run(f"decide chat --fixed {size} --from {time} --until 1h --why Why")
    assert {
        at(seconds / 60) or Autoscaler(redis, [fleet.id]).size(fleet, [], {}).count
        for seconds in range(3500, 3620, 5)
    } == {2}


def test_replicas_are_ordered_a_cold_start_ahead_and_go_when_the_time_is_over(launched, at, redis):
    fleet = launched(1)
    fleet.replicas.create(setup=fleet.replica_spec.setup, cold_start_s=300, state="stopped")
    run("decide chat --fixed 3 --from 1h --until 30m --why Launch")
    counts = [
        at(minutes) or Autoscaler(redis, [fleet.id]).size(fleet, [], {}).count for minutes in (40, 54, 61, 91)
    ]
    assert counts == [1, 3, 3, 1]
    assert "wants 3 ready by" in fleet.scalings.get(after=3).reason


@pytest.mark.slow
def test_pages_caches_and_exports_follow_the_time_with_no_new_entry(fleet, at, client, tmp_path):
    run("decide chat --floor 1 --ceiling 3 --from 1h --until 30m --why Launch")
    tag = ""
    for minutes, shown, seq in ((1, "Upcoming", 3), (61, "<strong>1 to 3<", 4), (91, "<strong>2<", 3)):
        at(minutes)
        page = client.get("/", headers={"If-None-Match": tag})
        assert shown in page.text
        tag = page["ETag"]
        export(tmp_path / "copy")
        pages = {each: (tmp_path / f"copy/entries/{each}/index.html").read_text() for each in (3, 4)}
        assert [each for each, text in pages.items() if "· In force" in text] == [seq]


def test_a_decision_counts_though_the_clock_is_stepped_back(fleet, at):
    at(-60)
    run("decide chat --fixed 1 --why Why")
    assert sizes(fleet, at, -60, 5) == [1, 1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--floor 1", "go together"),
        ("--fixed 1 --cancel 3", "yet to begin"),
        ("--fixed 1 --ceiling 2", "go together"),
        ("--floor 2 --ceiling 1", "above the ceiling"),
        ("--floor 0 --ceiling 4", "at most 3"),
        ("--fixed 1 --queue-target 2h", "to an hour"),
        ("--fixed 1 --until 9999-01-01", "within a year"),
        ("--fixed 1 --from 1h --until 1ms", "end before it begins"),
        (f"--fixed 1 --from {timezone.now() - timedelta(days=1):%Y-%m-%d}", "would begin at .* has passed"),
        (f"--fixed 1 --until {timezone.now() - timedelta(days=1):%Y-%m-%d}", "has passed"),
    ],
)
def test_bounds_and_times_that_make_no_sense_are_refused(fleet, flags, cause):
    with pytest.raises(Refusal, match=cause):
        run(f"decide chat --why Why {flags}")
