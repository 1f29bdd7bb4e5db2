from asgiref.sync import async_to_sync

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.fleets.callers import look_up_caller
from fleetops.fleets.decisions import Proposal, decide
from serving.router.callers import key_digest


def caller_of(key):
    return async_to_sync(look_up_caller)(key_digest(key))


def test_the_router_is_told_only_the_fleets_that_a_key_may_use(admin, fleet, make_fleet, make_user):
    make_fleet("other")
    maria = make_user("maria", Scope.INFER, fleet)
    assert list(caller_of(create_key(maria, maria, [Scope.INFER])).routes) == ["chat"]
    assert not caller_of(create_key(admin, admin, [Scope.METRICS])).may_infer
    assert caller_of("unknown") is None


def test_the_router_is_told_of_a_fleet_decided_to_zero(admin, fleet, make_fleet):
    make_fleet("other")
    decide(admin, fleet, Proposal(0, "Off"))
    routes = caller_of(create_key(admin, admin, [Scope.INFER])).routes
    assert (routes["chat"].switched_off, routes["other"].switched_off) == (True, False)
