from datetime import timedelta

import pytest

from fleetops.access.models import Scope
from fleetops.access.permissions import Denied
from fleetops.errors import Refusal
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.entries.notes import Note, respond, write_lesson
from fleetops.record.models import Kind
from tests.support.records import add_samples

MEASURED = Note("Text", title="Title", measured=timedelta(hours=1))


@pytest.mark.parametrize(("level", "volumes"), [("lessons", False), ("private", False), ("full", True)])
def test_volumes_are_written_only_at_the_full_level(admin, make_fleet, level, volumes):
    add_samples(fleet := make_fleet("chat", level=level))
    body = write_lesson(admin, fleet, MEASURED).content
    figures = {figure["name"]: figure["value"] for figure in body["figures"]}
    assert (figures["Mean utilization"], figures["Time covered"]) == (50, 16.7)
    assert (figures.get("Requests"), len(body["charts"])) == ((50, 2) if volumes else (None, 1))
    assert set(body["charts"][0]["series"][0]["values"]) == {None, 50}


def test_measurements_need_the_metrics_scope_and_something_measured(admin, fleet, make_user):
    with pytest.raises(Denied, match="metrics"):
        write_lesson(make_user("maria", Scope.DECIDE), fleet, MEASURED)
    with pytest.raises(Refusal, match="was measured"):
        write_lesson(admin, fleet, MEASURED)


def test_one_who_only_replies_corrects_themselves_and_nobody_else(fleet, make_user):
    maria = make_user("maria", Scope.REPLY, fleet)
    reply = respond(maria, Kind.REPLY, 3, Note("Text"))
    assert respond(maria, Kind.CORRECTION, reply.seq, Note("Text")).content["corrects"] == reply.seq
    for kind, seq in ((Kind.CORRECTION, 3), (Kind.OUTCOME, 3), (Kind.REPLY, 1)):
        with pytest.raises(Denied):
            respond(maria, kind, seq, Note("Text", verdict="right"))


def test_an_outcome_checks_a_decision(admin, fleet):
    with pytest.raises(Refusal, match="entry 2 is not one"):
        respond(admin, Kind.OUTCOME, 2, Note("Text", verdict="right"))
    with pytest.raises(Refusal, match="verdict"):
        respond(admin, Kind.OUTCOME, 3, Note("Text"))


def test_a_reply_to_a_withheld_entry_is_withheld_though_the_fleet_is_public_now(admin, make_fleet):
    configure(admin, make_fleet("chat", level="private"), FleetSettings(level="lessons"))
    assert [respond(admin, Kind.REPLY, seq, Note("Text")).body.public for seq in (3, 4)] == [False, True]
