from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection

from fleetops.access.models import Scope
from fleetops.access.permissions import Denied
from fleetops.errors import Refusal
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.decisions import OutdatedDraft, decide
from fleetops.fleets.lifecycle import remove_fleet
from fleetops.fleets.models import Decision, Fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record.models import Entry
from fleetops.record.text import MAX_TEXT_BYTES


def test_a_decision_names_what_keeps_it_from_being_replayed(fleet, make_user):
    first = fleet.decision_in_force()
    second = decide(
        make_user("maria", Scope.DECIDE, fleet),
        fleet,
        Proposal(3, " One\r\nTwo ", [1], ["Four:  dear"], "No queue"),
    )
    assert fleet.decision_in_force() == second
    assert second.entry.content == {
        "kind": "decision",
        "log": first.entry.content["log"],
        "author": {"name": "maria", "type": "person"},
        "fleet": {"id": fleet.id, "name": "chat"},
        "text": "One\nTwo",
        "size": {"floor": 3, "ceiling": 3},
        "queue_target_s": 1,
        "from": None,
        "until": None,
        "cancels": [],
        "rejected": ["Four: dear"],
        "prediction": {"text": "No queue"},
        "removes": False,
        "previous_size": {"floor": 2, "ceiling": 2},
        "displaces": [{"entry": 3, "effect": "supersedes"}],
        "replaces": first.entry.digest,
        "cites": [1, fleet.configuration_id],
        "salt": second.entry.content["salt"],
    }


@pytest.mark.parametrize(
    ("proposal", "cause"),
    [
        (Proposal(-1, "Why"), "from 0 to"),
        (Proposal(4, "Why"), "at most 3"),
        (Proposal(1, " \n"), "reason is empty"),
        (Proposal(1, "a\x00b"), "not text"),
        (Proposal(1, "caf\udce9"), "not text"),
        (Proposal(1, "é" * (MAX_TEXT_BYTES // 2 + 1)), "64 KiB"),
        (Proposal(1, "Why", cites=[10**30]), "no entry"),
        (Proposal(1, "Call it with fo_" + "a" * 10 + "_" + "b" * 64), "never published"),
        (Proposal(1, "Why", prediction="-----BEGIN OPENSSH PRIVATE KEY-----"), "never published"),
    ],
)
def test_a_bad_decision_is_refused_and_logs_nothing(admin, fleet, proposal, cause):
    with pytest.raises(Refusal, match=cause):
        decide(admin, fleet, proposal)
    assert Entry.objects.count() == 3


def test_of_many_who_decide_at_once_one_wins_and_the_others_are_told(committing, admin, fleet):
    def attempt(number):
        try:
            return decide(admin, Fleet.objects.get(), Proposal(1, f"Mine, {number}"), replacing=3).entry_id
        except OutdatedDraft as told:
            return "admin set this fleet to 1 in entry 4" in str(told)
        finally:
            connection.close()

    with ThreadPoolExecutor(6) as pool:
        assert sorted(pool.map(attempt, range(6))) == [True] * 5 + [4]


def test_a_decision_that_is_overtaken_while_it_is_being_signed_is_refused(admin, fleet, register_key):
    key = register_key(admin)

    def slowly(body):
        decide(admin, fleet, Proposal(3, "Meanwhile"))
        return key.sign(body)

    with pytest.raises(OutdatedDraft, match="to 3 in entry 5"):
        decide(admin, fleet, Proposal(1, "Mine"), sign=slowly)


@pytest.mark.slow
def test_a_fleet_can_require_its_authors_own_keys(admin, fleet, register_key):
    configure(admin, fleet, FleetSettings(own_key_required=True))
    for unsigned in (
        lambda: decide(admin, fleet, Proposal(1, "Why")),
        lambda: remove_fleet(admin, fleet, "Why"),
    ):
        with pytest.raises(Refusal, match="own key"):
            unsigned()
    key = register_key(admin)
    assert decide(admin, fleet, Proposal(1, "Why"), sign=key.sign).entry.body.signer == key.fingerprint()


@pytest.mark.slow
def test_a_grant_on_another_fleet_decides_nothing(fleet, make_fleet, make_user):
    with pytest.raises(Denied):
        decide(make_user("maria", Scope.DECIDE, make_fleet("other")), fleet, Proposal(1, "Why"))
    with pytest.raises(Denied):
        decide(make_user("client", Scope.INFER), fleet, Proposal(9, "More than its URLs"))


def test_an_entry_is_not_kept_without_the_change_that_it_records(admin, fleet, monkeypatch):
    monkeypatch.setattr(Decision, "save", lambda *args, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        decide(admin, fleet, Proposal(1, "Why"))
    assert Entry.objects.count() == 3
