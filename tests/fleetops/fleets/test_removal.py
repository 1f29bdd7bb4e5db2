"""Removing a fleet ends the access to it, visibly, and deletes its secrets."""

import pytest
from django.utils import timezone

from fleetops.access.grants import grant
from fleetops.access.groups import add_group
from fleetops.access.keys import create_key
from fleetops.access.models import ApiKey, Event, Grant, Scope
from fleetops.errors import Refusal
from fleetops.fleets import removal
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.controller.reconcile import record_shutdown
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet, remove_fleet
from fleetops.fleets.models import Fleet, Replica
from fleetops.fleets.proposals import Proposal
from fleetops.record.visibility import Reader
from tests.support.commands import run


def audited(fleet):
    events = Event.objects.filter(fleet_id=fleet.id, text__contains="was removed")
    return sorted(events.values_list("actor", "text"))


def test_the_command_and_the_audit_log_say_whose_access_ended(admin, make_fleet, make_user):
    fleet, other = make_fleet("chat", level="private"), make_fleet("other")
    maria, auditor = make_user("maria", Scope.METRICS, fleet), make_user("auditor", Scope.METRICS)
    grant(admin, maria, Scope.INFER, other.id)
    grant(admin, add_group(admin, "on-call"), Scope.OPERATE, fleet.id)
    create_key(admin, maria, [Scope.METRICS], fleet.id)
    key = ApiKey.objects.get()
    create_key(admin, maria, [Scope.INFER])
    output = run("fleet remove chat")
    assert "Ended the grant of 'metrics' to maria." in output
    assert "Ended the grant of 'operate' to the group on-call." in output
    assert f"Revoked the key {key} of maria" in output
    assert "can still read its withheld entries" in output
    assert audited(fleet) == [
        ("admin", f"Revoked {what}, because the fleet chat was removed.")
        for what in ("metrics from maria", "operate from the group on-call", f"the key {key} of maria")
    ]
    assert set(Grant.objects.values_list("fleet_id", flat=True)) == {"", other.id}
    assert list(ApiKey.objects.exclude(revoked_at=None)) == [key]
    reads = [
        Reader.of(each).readable().filter(fleet_id=fleet.id).exists() for each in (maria, auditor, admin)
    ]
    assert reads == [False, True, True]


def test_a_removal_that_is_logged_as_a_decision_cleans_up_too(admin, fleet, make_user):
    make_user("maria", Scope.INFER, fleet)
    configure(admin, fleet, FleetSettings(), upstream_keys=["secret"])
    decide(admin, fleet, Proposal(0, "Done.", removes=True))
    assert (Grant.objects.count(), Fleet.objects.get().upstream_keys) == (0, {})
    with pytest.raises(Refusal, match="removed"):
        configure(admin, fleet, FleetSettings(), upstream_keys=["secret"])


def test_a_commands_arguments_are_deleted_once_its_replicas_have_stopped(admin):
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), command="env TOKEN=secret serve {port}")
    Fleet.objects.update(rollback_to={"backend_spec": fleet.backend_spec})
    fleet.add_replica(key="k")
    remove_fleet(admin, fleet, "Done.")
    record_shutdown()
    assert "secret" not in str([*Fleet.objects.values(), *Replica.objects.values()])


def test_a_fleet_that_was_removed_without_cleaning_up_is_cleaned_up_once(admin, fleet, make_fleet, make_user):
    make_user("maria", Scope.INFER, fleet)
    make_user("noor", Scope.INFER, other := make_fleet("other"))
    Fleet.objects.update(upstream_keys={fleet.backend.server_urls[0]: "secret"})
    Fleet.objects.filter(id=fleet.id).update(removed_at=timezone.now())
    removal.clean_up_all()
    removal.clean_up_all()
    assert audited(fleet) == [("", "Revoked infer from maria, because the fleet chat was removed.")]
    assert list(Fleet.objects.exclude(upstream_keys={})) == [other]
    assert Grant.objects.get().fleet_id == other.id
