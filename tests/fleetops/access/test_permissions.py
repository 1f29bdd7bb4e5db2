from datetime import timedelta

import pytest
from django.contrib.auth.models import AnonymousUser
from django.utils import timezone

from fleetops.access.grants import revoke
from fleetops.access.keys import active_key, create_key, revoke_key
from fleetops.access.models import ApiKey, Scope
from fleetops.access.permissions import ADMINISTER, Denied, permitted_fleets
from fleetops.access.users import add_user
from fleetops.errors import Refusal
from serving.router.auth import key_digest


def test_an_admin_has_every_scope_and_an_anonymous_reader_none(admin):
    for scope in (*Scope, ADMINISTER):
        assert "any fleet" in permitted_fleets(admin, scope)
        assert not permitted_fleets(AnonymousUser(), scope)


def test_a_grant_covers_its_scope_on_its_fleet_alone(make_user, fleet):
    maria = make_user("maria", Scope.DECIDE, fleet)
    assert fleet.id in permitted_fleets(maria, Scope.DECIDE)
    assert "another" not in permitted_fleets(maria, Scope.DECIDE)
    assert not permitted_fleets(maria, Scope.METRICS)


def test_an_expired_grant_a_disabled_user_and_being_staff_give_nothing(make_user):
    expired = make_user("expired", Scope.INFER, expires_at=timezone.now() - timedelta(seconds=1))
    disabled, staff = make_user("disabled", Scope.INFER), make_user("staff")
    disabled.is_active, staff.is_staff = False, True
    assert not any(permitted_fleets(user, Scope.INFER) for user in (expired, disabled, staff))


def test_a_key_has_at_most_its_own_scopes_and_its_owners_rights_now(admin, make_user, fleet):
    maria = make_user("maria", Scope.INFER)
    narrow = active_key(key_digest(create_key(maria, maria, [Scope.INFER, Scope.DECIDE], fleet.id)))
    assert (
        fleet.id in permitted_fleets(narrow, Scope.INFER),
        "another" in permitted_fleets(narrow, Scope.INFER),
    ) == (True, False)
    assert not permitted_fleets(narrow, Scope.DECIDE)
    revoke(admin, maria, Scope.INFER)
    assert not permitted_fleets(narrow, Scope.INFER)
    admins = active_key(key_digest(create_key(admin, admin, [Scope.INFER])))
    assert not permitted_fleets(admins, Scope.DECIDE)
    assert not permitted_fleets(admins, ADMINISTER)


def test_a_key_is_stored_only_as_a_hash_and_can_be_revoked(admin, make_user):
    key = create_key(admin, admin, [Scope.INFER])
    assert key.split("_")[-1] not in str(list(ApiKey.objects.values()))
    with pytest.raises(Denied):
        revoke_key(make_user("maria"), key)
    revoke_key(admin, key)
    assert active_key(key_digest(key)) is None


def test_revoking_on_one_fleet_does_not_pretend_to_end_a_grant_on_all(admin, make_user, fleet):
    with pytest.raises(Refusal, match="on every fleet"):
        revoke(admin, make_user("maria", Scope.INFER), Scope.INFER, fleet.id)


@pytest.mark.parametrize("name", ["site", "*", "a,b", "a b", "Site", "maria\n", "", "a" * 65, "admin"])
def test_a_name_must_be_new_and_safe_as_a_signers_principal(admin, name):
    with pytest.raises(Refusal, match="Cannot add the user"):
        add_user(name, "a long password")
