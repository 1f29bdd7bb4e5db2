from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.fleets.entries.cold_starts import MIN_INTERVAL, publish_cold_starts
from fleetops.record.models import Entry, Kind


@pytest.fixture
def start(fleet, monkeypatch):
    """Each is a while after the last. None is one that fails."""
    now = [timezone.now()]
    monkeypatch.setattr(timezone, "now", lambda: now[0])

    def add(*times, kind="fresh"):
        now[0] += MIN_INTERVAL + timedelta(seconds=1)
        for seconds in times:
            facts = {
                "cold_start_s": seconds,
                "start_kind": kind,
                "phases": {"placement": 0.1, "imports": None},
            }
            facts = facts if seconds else {"failed": True}
            fleet.replicas.create(
                setup=fleet.replica_spec.setup, unpublished=True, ordered_at=now[0], **facts
            )
        now[0] += timedelta(seconds=1)
        publish_cold_starts(fleet, [])
        return [entry.content for entry in Entry.objects.filter(body__kind=Kind.COLD_START).order_by("seq")]

    return add


def figures(content):
    return {figure["name"]: figure["value"] for figure in content["figures"]}


def test_the_first_starts_are_published_together_with_failures_and_unknown_phases(start, client):
    [content] = start(None, *range(1, 100))
    assert figures(content).items() >= {"Completed": 60, "Failed": 1}.items()
    page = client.get(f"/entries/{Entry.objects.latest('seq').seq}/").text
    assert "Imports</th><td>unknown" in page
    assert "Placement</th><td>0.1 s" in page


def test_later_starts_are_published_only_once_they_have_shifted(start):
    for seconds in (10, 11, 9, 30, 10, 12, 10, 30, 30, 30):
        assert len(start(seconds)) == 1
    _, shift = start(30, 30)
    assert (figures(shift)["Median"], "was 10 s" in shift["text"]) == (30, True)
    assert len(start(30)) == 2


def test_starts_that_begin_to_fail_are_a_shift(start):
    start(10)
    assert figures(start(None, None, None, 10)[1])["Failed"] == 3


def test_each_kind_of_start_has_a_distribution_of_its_own(start):
    start(10)
    assert [(each["start"], figures(each)["Median"]) for each in start(0.3, kind="forked")] == [
        ("fresh", 10),
        ("forked", 0.3),
    ]
