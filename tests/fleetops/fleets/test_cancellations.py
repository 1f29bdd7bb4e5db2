"""Cancelling a scheduled decision, and decisions that displace others."""

import re
import shlex
from collections import Counter
from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.errors import Refusal
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.models import Decision
from fleetops.record import log
from fleetops.record.models import Entry
from tests.support.commands import run
from tests.support.forms import as_previewed, words
from tests.support.records import verify_stored


@pytest.fixture
def launching(fleet):
    """Entry 3 is the lasting size of 2, entry 4 a launch that is under way, and entry 5 is scheduled."""
    run("decide chat --fixed 3 --until 1h --why 'The launch.'")
    run("decide chat --fixed 1 --from 2d --until 1h --why 'A quiet hour.'")
    return fleet


@pytest.fixture
def staff(client, fleet, make_user):
    client.force_login(make_user("maria", Scope.DECIDE, fleet))
    return client


def assert_only_entry_5_is_gone(fleet):
    timeline = fleet.timeline()
    assert [each.decision.entry_id for each in timeline.periods] == [4, 3]
    assert (log.head().content["kind"], log.head().content["cancels"]) == ("cancellation", [5])


@pytest.mark.slow
def test_the_command_needs_no_size_and_changes_nothing_else(launching, client, tmp_path):
    assert "Entry 4 stays in force" in run("decide chat --cancel 5 --why Postponed")
    assert_only_entry_5_is_gone(launching)
    card = words(client.get("/")).partition("Entries, newest first")[0]
    assert ("The launch." in card, "Postponed" in card, "Back to 2 replicas from" in card) == (
        True,
        False,
        True,
    )
    page = words(client.get("/entries/5/"))
    assert ("Cancelled by entry 6 . It never took effect." in page, "It is in force" in page) == (True, False)
    assert "(cancelled)" in client.get("/feed.atom").text
    assert verify_stored(tmp_path).entries == 6


def test_the_button_beside_a_scheduled_size_leads_to_a_form_with_no_size(launching, staff):
    [path] = set(re.findall(r'href="(/fleets/chat/cancel/[^"]*)"', staff.get("/fleets/chat/").text))
    assert path in staff.get("/entries/5/").text
    assert "/cancel/" not in staff.get("/entries/3/").text + staff.get("/fleets/chat/?as=stranger").text
    sent = as_previewed(staff, path, {"why": "Postponed."})
    assert {staff.post(path, sent).url for _ in range(2)} == {"/entries/6/"}
    assert_only_entry_5_is_gone(launching)


def test_the_api_cancels_when_it_is_sent_no_size(launching, admin, client):
    headers = {"Authorization": f"Bearer {create_key(admin, admin, [Scope.DECIDE])}"}

    def post(**fields):
        return client.post("/api/fleets/chat/decisions/", fields, "application/json", headers=headers)

    assert "'prediction' needs a size" in post(cancels=[5], why="Why", prediction="Calm").text
    assert post(cancels=[5], why="Postponed.").json()["headline"] == "admin cancels decision 5 on chat"
    assert_only_entry_5_is_gone(launching)


@pytest.mark.slow
def test_a_fleet_that_requires_own_keys_requires_them_to_cancel(
    served, launching, admin, register_key, client
):
    configure(admin, launching, FleetSettings(own_key_required=True))
    key = register_key(admin)
    with pytest.raises(Refusal, match="own key"):
        run("decide chat --cancel 5 --why Postponed")
    client.force_login(admin)
    command = re.search(
        "fleetops (decide .*) --key", words(client.post("/fleets/chat/cancel/5/", {"why": "Off."}))
    )
    assert "cancels decision 5" in run(f"{command[1]} --key {shlex.quote(str(key.path))}")
    assert_only_entry_5_is_gone(launching)
    assert log.head().body.signer == key.fingerprint()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("", "Give a size"),
        ("--cancel 4", "it has begun"),
        ("--cancel 2", "not a decision on chat"),
        ("--cancel 5 --until 1h", "--until needs a size"),
        ("--cancel 5 --expect-within 0", "--expect-within needs a size"),
        ("--cancel 5 --replacing 4", "in entry 5"),
    ],
)
def test_a_cancellation_that_makes_no_sense_is_refused(launching, flags, cause):
    with pytest.raises(Refusal, match=cause):
        run(f"decide chat --why Why {flags}")
    assert log.head().seq == 5


def test_a_second_decision_for_the_same_time_says_that_it_cancels_the_first(launching, staff):
    begins = launching.latest_decision().begins_at
    filled = {"fixed": 2, "begins": f"{begins:%Y-%m-%dT%H:%M:%S}", "why": "Mine.", "replacing": 5}
    assert "It cancels entry 5 , which had not yet begun." in words(
        staff.post("/fleets/chat/decide/", filled)
    )
    assert "It cancels entry 5." in run(f"decide chat --fixed 2 --from {begins.isoformat()} --why Mine")
    assert log.head().content["displaces"] == [
        {"entry": 3, "effect": "supersedes"},
        {"entry": 5, "effect": "cancels"},
    ]


def test_removing_a_fleet_cancels_what_was_to_come(launching, client):
    assert "It cancels entry 5." in run("fleet remove chat")
    listed = client.get("/api/entries/?kind=decision").json()["entries"]
    assert [each["status"]["state"] for each in listed] == ["ended", "cancelled", "superseded", "superseded"]


def test_the_preview_refuses_what_publishing_would(launching, staff, admin):
    def refusal(path, **filled):
        preview = staff.post(f"/fleets/chat/{path}/", {"fixed": 1, "why": "Why"} | filled)
        assert (preview.status_code, "Preview, not yet published" in preview.text) == (400, False)
        return words(preview)

    assert "which has passed" in refusal("decide", begins=f"{timezone.now() - timedelta(hours=1):%FT%H:%M}")
    assert "it has begun" in refusal("cancel/4")
    run("decide chat --cancel 5 --why Postponed")
    assert "entry 6 has cancelled it already" in refusal("cancel/5")
    run("fleet remove chat")
    # The removal has ended the grant.
    staff.force_login(admin)
    assert "has been removed" in refusal("decide")


def test_all_that_is_to_come_is_listed_by_number_even_if_it_is_redacted(fleet, client):
    for days in range(1, 6):
        run(f"decide chat --fixed {days % 3} --from {days}d --why 'For a customer.'")
    run("redact 5 --why 'It named a customer.'")
    to_come = words(client.get("/")).partition("Upcoming:")[2].partition("Entries, newest first")[0]
    assert re.findall(r"(\d) replicas? from [^.]*? by entry (\d)", to_come) == [
        (str(days % 3), str(days + 3)) for days in range(1, 6)
    ]


def test_what_a_private_time_scheduled_gives_away_no_size_or_time(admin, fleet, client):
    configure(admin, fleet, FleetSettings(level="private"))
    run("decide chat --fixed 3 --from 100d --until 1d --why Secret")
    configure(admin, fleet, FleetSettings(level="lessons"))
    assert client.get("/api/fleets/chat/").json()["to_come"] == [
        {"entry": 5, "size": None, "from": None, "until": None},
        {"entry": 3, "size": {"floor": 2, "ceiling": 2}, "from": None, "until": None},
    ]
    run("decide chat --cancel 5 --why 'The secret launch is off.'")
    assert not log.head().body.public


def test_a_fleet_that_has_gone_private_publishes_no_state(admin, launching, client):
    configure(admin, launching, FleetSettings(level="private"))
    assert {each["status"] for each in client.get("/api/entries/").json()["entries"]} == {None}


def test_a_size_that_a_decision_cancels_is_not_the_size_before_it(fleet):
    run("decide chat --fixed 3 --from 1d --why Launch")
    run("decide chat --fixed 1 --from 2d --cancel 4 --why 'A smaller launch, a day later.'")
    assert log.head().content["previous_size"] == {"floor": 2, "ceiling": 2}


def test_a_temporary_size_is_not_said_to_outlast_the_one_that_takes_over(fleet, client):
    run("decide chat --fixed 3 --until 5h --why Incident")
    run("decide chat --fixed 1 --from 1h --until 3h --why Quiet")
    run("decide chat --fixed 2 --from 2h --why Usual")
    quiet, usual = client.get("/api/fleets/chat/").json()["to_come"]
    assert quiet["until"] == usual["from"]
    assert (
        f"{fleet.decisions.get(entry=5).begins_at:%H:%M} UTC."
        in re.search("It is in force until .*? UTC.", words(client.get("/")))[0]
    )


def test_what_a_scheduled_decision_was_to_displace_is_told_as_past(launching, client):
    run("decide chat --fixed 3 --why 'Entry 3 never returns.'")
    page = words(client.get("/entries/5/"))
    assert "When it was logged, it was due to interrupt entry 3" in page
    assert "due to resume" not in page + words(client.get("/entries/4/"))


def test_a_redaction_does_not_say_that_a_scheduled_size_has_been_set(launching, client):
    run("redact 5 --why 'It named a customer.'")
    assert re.search("asked for 1 replica from .* until ", words(client.get("/entries/6/")))


def test_an_admin_is_told_the_times_that_a_stranger_is(launching, admin, client):
    stranger = client.get("/api/entries/3/").json()["status"]
    client.force_login(admin)
    assert stranger["at"]
    assert client.get("/api/entries/3/").json()["status"] == stranger


@pytest.mark.slow
def test_a_thousand_scheduled_decisions_have_their_states(fleet):
    first, day = log.head().seq + 1, timedelta(days=1)
    seqs = range(first, first + 1100)
    Entry.objects.bulk_create(
        Entry(seq=seq, time=timezone.now(), digest=seq, body_digest=seq) for seq in seqs
    )
    starts = {seq: timezone.now() + seq * day / 4 for seq in seqs}
    Decision.objects.bulk_create(
        Decision(seq, fleet.id, floor=3, ceiling=3, timed=True, begins_at=at, ends_at=at + day / 8)
        for seq, at in starts.items()
    )
    states = Counter(each.state for each in fleet.decisions.statuses().values())
    assert states == {"in force": 1, "scheduled": 1100}


def test_a_strangers_draft_does_not_tell_whose_a_withheld_decision_is(admin, fleet, client, register_key):
    configure(admin, fleet, FleetSettings(level="private"))
    run("decide chat --fixed 3 --why Secret")
    configure(admin, fleet, FleetSettings(level="lessons"))
    run("decide chat --fixed 1 --why Public")
    sent = {"why": "Why", "fingerprint": register_key(admin).fingerprint()}
    withheld, unknown = (
        client.post("/api/fleets/chat/drafts/", sent | {"cancels": [seq]}, "application/json").text
        for seq in (5, 99)
    )
    assert "yet to begin" in withheld
    assert withheld == unknown.replace("99", "5")


def test_a_scheduled_decision_that_overtakes_one_is_not_said_to_have_set_the_size(launching):
    with pytest.raises(Refusal, match="admin scheduled a size of 1 in entry 5"):
        run("decide chat --fixed 2 --replacing 4 --why Late")
