"""What an operator does to a replica, through the control loop and a real keeper."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.access.models import Event, Scope
from fleetops.errors import Refusal
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.models import Intervention
from fleetops.fleets.operations import operate, replica_named
from fleetops.fleets.proposals import Proposal
from fleetops.record.models import Entry, Kind
from tests.support.fleets import in_rotation, states

pytestmark = pytest.mark.usefixtures("local_node")


@pytest.fixture
def two(launched, until):
    fleet = launched(2)
    until(lambda: states(fleet) == ["ready"] * 2)
    yield fleet
    assert [each.after for each in fleet.scalings.all()] == [2]
    assert Entry.objects.filter(body__kind=Kind.DECISION).count() == 1


@pytest.mark.slow
@pytest.mark.parametrize(("action", "fewest_ready"), [("drain", 1), ("restart", 2)])
def test_a_replica_is_replaced_and_the_size_stays(two, admin, redis, until, action, fewest_ready):
    going, staying = two.replicas.live()
    operate(admin, going, action)
    ready = []
    until(
        lambda: (
            ready.append(len(in_rotation(redis, two)))
            or (states(two) == ["ready"] * 2 and going not in two.replicas.live())
        )
    )
    going.refresh_from_db()
    assert (min(ready), going.failed, staying in two.replicas.live()) == (fewest_ready, False, True)
    assert f"admin {action}ed it" in going.reason
    events = two.replica_events.order_by("id").values_list("replica", "kind", "reason")
    assert list(events) == [(going.id, kind, going.reason) for kind in dict.fromkeys([action, "drain"])]
    assert going.id in Event.objects.get(topic="operation").text


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["time", "return"])
def test_an_ejected_replica_keeps_running_and_returns(two, admin, redis, until, ending):
    out, other = two.replicas.live()
    operate(admin, out, "eject", timedelta(hours=1))
    until(lambda: states(two) == ["ejected", "ready"])
    assert in_rotation(redis, two) == {other.id}
    with pytest.raises(Refusal, match="only ready replica"):
        operate(admin, other, "eject")
    if ending == "time":
        Intervention.objects.update(until=timezone.now())
    else:
        operate(admin, out, "return")
    until(lambda: in_rotation(redis, two) == {out.id, other.id})
    assert two.replicas.count() == 2


def test_a_spare_server_takes_the_place_of_a_drained_one(admin, stand_in, until):
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), urls=[stand_in().url, stand_in().url])
    until(lambda: states(fleet) == ["ready"])
    with pytest.raises(Refusal, match="restart it there"):
        operate(admin, first := fleet.replicas.get(), "restart")
    operate(admin, first, "drain")
    until(lambda: states(fleet) == ["ready"] and fleet.replicas.live().get().id != first.id)
    assert fleet.replicas.live().get().url != first.url


def test_an_ejection_does_not_undo_a_restart(admin, fleet):
    first, _ = (fleet.replicas.create(state="ready", key="k") for _ in range(2))
    operate(admin, first, "restart")
    with pytest.raises(Refusal, match="being replaced"):
        operate(admin, first, "eject")


def test_another_fleets_replica_is_as_unknown_as_none(fleet, make_fleet, make_user):
    operator = make_user("operator", Scope.OPERATE, fleet)
    for replica_id in (make_fleet("other").replicas.create().id, "0" * 12):
        with pytest.raises(Refusal, match=f"There is no replica '{replica_id}' that operator may operate"):
            replica_named(operator, replica_id)
