"""Imported and polled cold starts reach the record and the fleet's page."""

from datetime import timedelta

import numpy as np
import pytest
from django.utils import timezone

from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.record import log
from fleetops.record.models import Entry, Kind
from fleetops.sizing import cold_starts, tasks
from fleetops.sizing.cold_starts import publish_stored_starts
from fleetops.sizing.models import Import, Prometheus
from fleetops.sizing.traffic.imports import import_traffic, withdraw
from fleetops.sizing.traffic.store import store
from tests.fleetops.thread.pages.test_cold_starts import section
from tests.support.commands import run
from tests.support.traffic import midnight, rates

NAN = np.nan
MINUTE = timedelta(minutes=1)


@pytest.fixture
def seen(make_observed):
    return make_observed(model_name="Small")


@pytest.fixture
def shown(client):
    return lambda: section(client.get("/fleets/seen/").text)


@pytest.fixture
def load(admin, seen):
    def imported(starts_s, begins):
        import_traffic(admin, seen, rates([1] * len(starts_s), 60, begins, cold_start=starts_s))
        return published(seen)

    return imported


def wait_a_minute(monkeypatch):
    later = timezone.now() + MINUTE
    monkeypatch.setattr(timezone, "now", lambda: later)


def published(fleet, now=None):
    publish_stored_starts(fleet, now or timezone.now())
    return list(Entry.objects.filter(body__kind=Kind.COLD_START).order_by("seq"))


def figures(entry):
    return [each["value"] for each in entry.content["figures"]]


def test_the_periodic_task_publishes_imported_starts_once(admin, seen, shown):
    import_traffic(admin, seen, rates([1] * 5, 60, midnight(2), cold_start=[60, 0, NAN, 70, 95]))
    tasks._publish_all()
    [entry] = published(seen)
    assert (figures(entry), entry.content["cites"], entry.content["start"]) == (
        [70, 60, 95, 3],
        [2],
        "imported",
    )
    assert "Small: the configuration in force, entry 2." in shown()
    assert f"Imported from files up to {midnight(2):%-d %b %Y} 70 s from 60 to 95 s at least 3" in shown()
    assert "assumed to be of" in entry.content["text"]
    assert "assumed to be of" in shown()
    seen.published_starts = {}
    seen.save()
    assert published(seen) == [entry]


def test_traffic_without_starts_publishes_none(load, shown):
    assert load([NAN, 0], midnight(2)) == []
    assert "No cold start is known" in shown()


def test_each_start_is_of_the_configuration_that_was_on_record(admin, seen, load, shown, monkeypatch):
    now = timezone.now().replace(second=0, microsecond=0)
    for minutes, choices in (
        (10, FleetSettings(model_name="Large")),
        (12, FleetSettings(contact="Someone else")),
    ):
        monkeypatch.setattr(timezone, "now", lambda minutes=minutes: now + minutes * MINUTE)
        configure(admin, seen, choices)
    monkeypatch.setattr(timezone, "now", lambda: now + 20 * MINUTE)
    small, large = load([20, 30, 200, 210, 250], now + 8 * MINUTE)
    assert (figures(small), small.content["cites"]) == ([25, 20, 30, 2], [2])
    assert (figures(large), large.content["cites"]) == ([210, 200, 250, 3], [5])
    assert shown().index("Large") < shown().index("210 s") < shown().index("Small") < shown().index("25 s")
    assert "assumed" not in shown() + small.content["text"]


def test_later_starts_add_to_the_figures_and_supersede_nothing(load, shown):
    load([60], midnight(3))
    _, second = load([70, 80], midnight(2))
    assert (figures(second), second.content["supersedes"]) == ([70, 60, 80, 3], [])
    assert shown().count("Imported from files") == 1


def test_an_import_that_replaces_starts_supersedes_them_and_so_does_its_withdrawal(admin, seen, load, shown):
    [first] = load([60, 70], midnight(2))
    _, wrong = load([600, 700], midnight(2))
    assert (figures(wrong)[0], wrong.content["supersedes"]) == (650, [first.seq])
    withdraw(admin, seen, 2, "The wrong file.")
    _, _, right = published(seen)
    assert (figures(right)[0], right.content["supersedes"]) == (65, [wrong.seq])
    assert right.content["text"].startswith("An import was withdrawn.")
    assert (" 65 s " in shown(), "650" in shown()) == (True, False)


def test_withdrawing_the_only_import_leaves_none_known(admin, client, seen, load, shown):
    [first] = load([60, 70], midnight(2))
    withdraw(admin, seen, 1, "The wrong file.")
    _, notice = published(seen)
    assert (figures(notice), notice.content["supersedes"]) == ([], [first.seq])
    assert "No cold start is known" in shown()
    assert (
        f"Cold starts of seen in entry {first.seq} are withdrawn"
        in client.get(f"/entries/{notice.seq}/").text
    )
    assert figures(load([60, 70], midnight(2))[2])[0] == 65


def test_starts_that_were_withheld_stay_withheld_when_the_fleet_is_no_longer_private(
    admin, seen, load, monkeypatch
):
    configure(admin, seen, FleetSettings(level="private"))
    load([60], midnight(5))
    _, hidden = load([70], midnight(4))
    configure(admin, seen, FleetSettings(level="lessons"))
    wait_a_minute(monkeypatch)
    *_, public = load([200], midnight(3))
    assert (public.body.public, figures(public)) == (True, [200, 200, 200, 1])
    withdraw(admin, seen, 2, "The wrong file.")
    [correction] = published(seen)[3:]
    assert (correction.body.public, correction.content["supersedes"]) == (False, [hidden.seq])


def test_redacted_starts_are_not_published_again(load, monkeypatch):
    [first] = load([60, 70], midnight(5))
    run(f"redact {first.seq} --why 'Under an agreement.'")
    wait_a_minute(monkeypatch)
    assert load([NAN, NAN], midnight(4)) == [first]
    assert figures(load([200], midnight(6))[1]) == [200, 200, 200, 1]


def test_starts_from_before_imports_were_listed_claim_no_origin(admin, seen, shown):
    import_traffic(admin, seen, rates([1], 60, midnight(2), cold_start=[60]))
    Import.objects.update(imported_at=None)
    assert published(seen)[0].content["start"] == "unknown"
    assert "Imported or polled" in shown()


def test_entries_that_a_restore_caught_up_are_not_withdrawn_for_want_of_their_import(seen, load):
    [first] = load([60], midnight(3))
    later = first.content | {"window": {"from": "2020-01-01T00:00:00Z", "until": "2020-01-02T00:00:00Z"}}
    caught_up = log.append(seen.draft(Kind.COLD_START, later))
    Import.objects.update(imported_at=midnight(1))
    log.append(log.Draft(log.compose(Kind.RESTORE, {"backup": {"seq": first.seq}})))
    seen.published_starts = {}
    seen.save()
    assert published(seen) == [first, caught_up]


def test_polled_starts_are_published_once_they_have_settled_and_then_when_they_shift(
    seen, shown, monkeypatch
):
    now = [timezone.now().replace(second=0, microsecond=0)]
    monkeypatch.setattr(timezone, "now", lambda: now[0])
    Prometheus.objects.create(fleet=seen, url="http://127.0.0.1:1", polled_until=now[0])

    def poll(*starts_s):
        store(seen, rates([1] * len(starts_s), 60, now[0], cold_start=starts_s))
        now[0] += len(starts_s) * MINUTE
        Prometheus.objects.update(polled_until=now[0])
        return published(seen)

    quiet = [NAN] * 10
    assert poll(90, 100) == []
    [first] = poll(*quiet)
    assert (figures(first), first.content["start"]) == ([95, 90, 100, 2], "polled")
    assert poll(*[100] * 6, *quiet) == poll(*[300] * 3, *quiet) == [first]
    _, shifted = poll(300, 300, *quiet)
    assert (figures(shifted)[0], "was 95 s" in shifted.content["text"]) == (300, True)
    assert "Polled from Prometheus" in shown()
    monkeypatch.setattr(cold_starts, "_ColdStartPublisher", None)
    assert len(poll(*quiet)) == 2, "a poll with no start compares nothing"
