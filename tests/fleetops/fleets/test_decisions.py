import pytest

from fleetops.access.models import Scope
from fleetops.access.permissions import Denied
from fleetops.errors import Refusal
from fleetops.fleets.decisions import MAX_TEXT_BYTES, Proposal, decide
from fleetops.fleets.models import Decision
from fleetops.record.models import Entry


def test_a_decision_names_what_keeps_it_from_being_replayed(fleet, make_user):
    first = fleet.decision_in_force()
    second = decide(make_user("maria", Scope.DECIDE, fleet), fleet, Proposal(3, " One\r\nTwo ", cites=[1]))
    assert fleet.decision_in_force() == second
    assert second.entry.content == {
        "kind": "decision",
        "log": first.entry.content["log"],
        "author": {"name": "maria", "type": "person"},
        "fleet": {"id": fleet.id, "name": "chat"},
        "text": "One\nTwo",
        "size": {"floor": 3, "ceiling": 3},
        "previous_size": {"floor": 2, "ceiling": 2},
        "replaces": first.entry.digest,
        "cites": [1, fleet.configuration_id],
        "salt": second.entry.content["salt"],
    }


@pytest.mark.parametrize(
    ("proposal", "cause"),
    [
        (Proposal(-1, "Why"), "from 0 to"),
        (Proposal(4, "Why"), "at most 3"),
        (Proposal(1, " \n"), "needs its reason"),
        (Proposal(1, "a\x00b"), "not text"),
        (Proposal(1, "caf\udce9"), "not text"),
        (Proposal(1, "é" * (MAX_TEXT_BYTES // 2 + 1)), "64 KiB"),
        (Proposal(1, "Why", cites=[10**30]), "no entry"),
    ],
)
def test_a_bad_decision_is_refused_and_logs_nothing(admin, fleet, proposal, cause):
    with pytest.raises(Refusal, match=cause):
        decide(admin, fleet, proposal)
    assert Entry.objects.count() == 3


def test_a_grant_on_another_fleet_decides_nothing(fleet, make_fleet, make_user):
    with pytest.raises(Denied):
        decide(make_user("maria", Scope.DECIDE, make_fleet("other")), fleet, Proposal(1, "Why"))


def test_an_entry_is_not_kept_without_the_change_that_it_records(admin, fleet, monkeypatch):
    monkeypatch.setattr(Decision, "save", lambda *args, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        decide(admin, fleet, Proposal(1, "Why"))
    assert Entry.objects.count() == 3
