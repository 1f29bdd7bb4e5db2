"""Cancellations and verdicts as 0.1.0 stored them. README.md lists the entries of the backup."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from fleetops.fleets.models import Decision
from fleetops.record import log
from fleetops.sizing.outcomes.publisher import review_verdicts
from tests.support.commands import run
from tests.support.forms import words
from tests.support.records import verify_stored
from tests.support.released import FOLDER

pytestmark = pytest.mark.slow


@pytest.fixture
def upgraded(committing, home, settings, monkeypatch):
    settings.HOME = home
    monkeypatch.setattr(timezone, "now", lambda: datetime(2027, 1, 2, tzinfo=UTC))
    run(f"restore {FOLDER}/cases/0.1.0-decisions.fleetops")


def test_its_decisions_have_their_true_states(upgraded, client):
    listed = client.get("/api/entries/?kind=decision&before=27").json()["entries"]
    assert {each["seq"]: (each["status"]["state"], each["status"]["by"]) for each in listed[:9]} == {
        16: ("superseded", 18),
        17: ("cancelled", 18),
        18: ("superseded", 22),
        20: ("cancelled", 21),
        21: ("scheduled", None),
        22: ("in force", None),
        24: ("superseded", 26),
        25: ("cancelled", 26),
        26: ("ended", None),
    }
    launch = Decision.objects.get(entry=17)
    assert launch.ends_at - launch.begins_at == timedelta(hours=4)
    backdated = words(client.get("/entries/22/"))
    assert set(re.findall(r"\b(31|1) Dec", backdated)) == {"31"}


def test_its_false_verdicts_are_superseded_once_and_its_true_ones_stand(upgraded, client, tmp_path):
    for _ in range(2):
        review_verdicts(timezone.now())
    assert log.head().seq == 30
    outcomes = {each["name"]: each["outcome"] for each in client.get("/api/fleets/").json()["fleets"]}
    bodies = {name: each["body"] for name, each in outcomes.items() if each}
    assert {
        name: (each["verdict"], each["cause"], each.get("supersedes")) for name, each in bodies.items()
    } == {
        "late": ("wrong", None, [10]),
        "modest": ("right", None, [11]),
        "guess": ("wrong", None, [12]),
        "sound": ("right", None, None),
    }
    assert client.get("/api/entries/10/").json()["superseded_by"] == 28
    assert verify_stored(tmp_path).entries == 30
