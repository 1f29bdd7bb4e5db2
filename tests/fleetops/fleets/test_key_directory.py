from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.utils import timezone

from fleetops.access.grants import grant
from fleetops.access.groups import add_group, set_membership
from fleetops.access.keys import create_key, limit_key, revoke_key, throttle_key
from fleetops.access.models import Scope
from fleetops.access.permissions import Denied
from fleetops.fleets.controller.routing import routing_table_of
from fleetops.fleets.decisions import decide
from fleetops.fleets.key_directory import KeyDirectory
from fleetops.fleets.proposals import Proposal
from serving.router.auth import KeyLimits, key_digest
from tests.support.commands import run


@pytest.fixture
def caller_of(db):
    """One directory for the whole test, as in a web worker."""
    directory = KeyDirectory()
    return lambda key: async_to_sync(directory.__call__)().get(key_digest(key))


def test_the_router_is_told_only_the_fleets_that_a_key_may_use(
    admin, fleet, make_fleet, make_user, caller_of
):
    make_fleet("other")
    maria = make_user("maria", Scope.INFER, fleet)
    assert list(caller_of(create_key(maria, maria, [Scope.INFER])).routes) == ["chat"]
    assert not caller_of(create_key(admin, admin, [Scope.METRICS])).may_infer
    assert caller_of("unknown") is None


def test_the_router_is_told_of_a_fleet_decided_to_zero(admin, fleet, make_fleet, caller_of):
    make_fleet("other")
    decide(admin, fleet, Proposal(0, "Off"))
    routes = caller_of(create_key(admin, admin, [Scope.INFER])).routes
    assert (routes["chat"].switched_off, routes["other"].switched_off) == (True, False)


def test_every_way_to_lose_access_is_noticed(admin, fleet, make_user, caller_of, monkeypatch):
    maria = make_user("maria", Scope.INFER)
    key = create_key(maria, maria, [Scope.INFER])
    in_an_hour = timezone.now() + timedelta(hours=1)
    maria.grants.update(expires_at=in_an_hour)
    assert caller_of(key).may_infer
    with monkeypatch.context() as patch:
        patch.setattr(timezone, "now", lambda: in_an_hour)
        assert not caller_of(key).may_infer
    maria.grants.update(expires_at=None)
    assert caller_of(key).may_infer
    type(maria).objects.filter(id=maria.id).update(is_active=False)
    assert caller_of(key) is None
    type(maria).objects.filter(id=maria.id).update(is_active=True)
    revoke_key(admin, key)
    assert caller_of(key) is None


def test_a_groups_grant_and_a_keys_expiry_reach_the_router(admin, fleet, make_user, caller_of, monkeypatch):
    maria, crew, end = make_user("maria"), add_group(admin, "crew"), timezone.now() + timedelta(hours=1)
    key = create_key(maria, maria, [Scope.INFER], expires_at=end)
    grant(admin, crew, Scope.INFER)
    for member in (True, False):
        set_membership(admin, crew, maria, member=member)
        assert caller_of(key).may_infer == member
    monkeypatch.setattr(timezone, "now", lambda: end)
    assert caller_of(key) is None


def test_a_throttle_applies_on_one_fleet_and_ends_by_itself(admin, fleet, make_fleet, caller_of, monkeypatch):
    make_fleet("other")
    key = create_key(admin, admin, [Scope.INFER])

    def throttles():
        return [(route.throttle, route.paused_until) for route in caller_of(key).routes.values()]

    throttle_key(admin, key, fleet.id, timedelta(hours=1), 5)
    assert throttles() == [(5, None), (None, None)]
    end = throttle_key(admin, key, fleet.id, timedelta(hours=1)).until
    assert throttles() == [(None, end.timestamp()), (None, None)]
    monkeypatch.setattr(timezone, "now", lambda: end)
    assert throttles() == [(None, None)] * 2


def test_only_an_admin_changes_a_keys_limits(admin, make_user, caller_of):
    maria = make_user("maria", Scope.INFER)
    key = create_key(admin, maria, [Scope.INFER], limits={"max_concurrent": 2})
    assert caller_of(key).limits == KeyLimits(concurrent=2)
    with pytest.raises(Denied):
        limit_key(maria, key, {"max_concurrent": None})
    limit_key(admin, key, {"max_concurrent": None})
    assert caller_of(key).limits is None


def test_the_queries_do_not_grow_with_the_keys(make_user, caller_of, django_assert_max_num_queries):
    for number in range(12):
        user = make_user(f"user{number}", Scope.INFER)
        key = create_key(user, user, [Scope.INFER])
    with django_assert_max_num_queries(14):
        assert caller_of(key).may_infer


def test_each_owner_has_a_scope_of_the_prefix_cache(admin, make_user, caller_of):
    maria = make_user("maria", Scope.INFER)
    first, second, other = (
        caller_of(create_key(each, each, [Scope.INFER])) for each in (maria, maria, admin)
    )
    assert first.cache_scope == second.cache_scope != other.cache_scope
    assert len(first.cache_scope) == 32


def test_a_fleet_shares_its_prefix_cache_only_when_it_is_set_to_and_says_so(admin, fleet):
    def is_shared():
        fleet.refresh_from_db()
        return routing_table_of(fleet, [], fleet.decision_in_force(), 0).config.share_prefix_cache

    assert not is_shared()
    run("fleet set chat --share-prefix-cache")
    assert is_shared()
    assert fleet.configuration.content["changed"] == ["share_prefix_cache"]
