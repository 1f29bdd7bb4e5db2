from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.access.grants import grant, grants_of, revoke
from fleetops.access.groups import add_group, remove_group, set_membership
from fleetops.access.models import Scope
from fleetops.access.permissions import Denied, permitted_fleets
from fleetops.errors import Refusal


@pytest.fixture
def crew(admin, fleet):
    grant(admin, group := add_group(admin, "crew"), Scope.OPERATE, fleet.id)
    return group


@pytest.fixture
def maria(admin, crew, make_user):
    set_membership(admin, crew, user := make_user("maria"), member=True)
    return user


@pytest.mark.slow
def test_a_member_has_a_groups_grant_and_no_more(maria, fleet, make_user):
    assert permitted_fleets(maria, Scope.OPERATE).fleet_ids == {fleet.id}
    assert not permitted_fleets(maria, Scope.METRICS)
    assert not permitted_fleets(make_user("other"), Scope.OPERATE)


@pytest.mark.parametrize("ending", ["leaving", "revoking", "expiry", "removal"])
def test_each_way_to_end_a_group_grant_works(admin, crew, maria, fleet, ending):
    {
        "leaving": lambda: set_membership(admin, crew, maria, member=False),
        "revoking": lambda: revoke(admin, crew, Scope.OPERATE),
        "expiry": lambda: grants_of(crew).update(expires_at=timezone.now() - timedelta(seconds=1)),
        "removal": lambda: remove_group(admin, crew),
    }[ending]()
    assert not permitted_fleets(maria, Scope.OPERATE)


def test_revoking_from_a_member_does_not_pretend_to_end_the_groups_grant(admin, maria):
    with pytest.raises(Refusal, match="through the group crew"):
        revoke(admin, maria, Scope.OPERATE)


def test_only_admins_change_groups(crew, maria):
    for change in (
        lambda: add_group(maria, "mine"),
        lambda: grant(maria, crew, Scope.DECIDE),
        lambda: set_membership(maria, crew, maria, member=False),
        lambda: remove_group(maria, crew),
    ):
        with pytest.raises(Denied):
            change()


@pytest.mark.parametrize("name", ["crew", "", "a b", "a/b", "a" * 65])
def test_a_name_must_be_new_and_fit_in_a_url(admin, crew, name):
    with pytest.raises(Refusal, match="group"):
        add_group(admin, name)
