"""An error in the work on one fleet is that fleet's alert, and stops nothing else."""

import pytest
from django.db import OperationalError

from fleetops.fleets.controller import heartbeat
from fleetops.fleets.controller import reconcile as controller
from fleetops.fleets.controller.autoscaler import Autoscaler
from fleetops.fleets.controller.dispatch import Dispatcher
from fleetops.fleets.controller.reconcile import reconcile
from fleetops.fleets.controller.replica_set import ReplicaSetController
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.models import Alert, Fleet, Replica
from fleetops.fleets.proposals import Proposal
from fleetops.sizing import tasks
from fleetops.sizing.outcomes import publisher
from fleetops.sizing.shapes import publisher as shape_publisher
from serving.protocol import redis_keys
from serving.protocol.messages import ReplicaState
from tests.support.fleets import alerts, in_rotation, states


@pytest.fixture
def pair(local_node, launched, admin, stand_in, until):
    """The fleet that is to fail, and one that comes after it in each step."""
    first, later = launched(1), add_fleet(admin, "later", Proposal(0, "Why"), urls=[stand_in().url])
    until(lambda: states(first) == ["ready"])
    return first, later


def fail_for(patch, fleet, owner, name):
    works = getattr(owner, name)

    def call(*arguments, **options):
        replicas = [each for argument in arguments if isinstance(argument, list) for each in argument]
        if fleet in arguments or any(each.fleet_id == fleet.id for each in replicas):
            raise ValueError("a secret")
        return works(*arguments, **options)

    patch.setattr(owner, name, call)


@pytest.mark.slow
def test_whichever_phase_fails_its_fleet_serves_on_and_the_others_are_resized(
    pair, admin, until, redis, agent, caplog
):
    failing, later = pair
    replica = failing.replicas.get()
    phases = [
        *(
            (controller, name)
            for name in ("sync_replicas", "check_rollout", "routing_table_of", "log_what_replicas_report")
        ),
        *((Dispatcher, name) for name in ("start_and_stop", "want_standbys")),
        (Autoscaler, "size"),
        (ReplicaSetController, "resize"),
        (controller, "publish_cold_starts"),
    ]
    for turn, phase in enumerate(phases, 1):
        caplog.clear()
        redis.delete(redis_keys.CONTROLLER_HEARTBEAT)
        Replica.objects.filter(id=replica.id).update(unpublished=True)
        with pytest.MonkeyPatch.context() as patch:
            fail_for(patch, failing, *phase)
            decide(admin, later, Proposal(turn % 2, f"Turn {turn}"))
            until(lambda turn=turn: states(later) == ["ready"] * (turn % 2))
            reconcile(redis)
        assert "(ValueError). The site's log has the cause." in alerts(failing), phase
        assert "secret" not in alerts(failing) + alerts(later)
        assert caplog.text.count("ValueError: a secret") == 1
        assert (in_rotation(redis, failing), heartbeat.read(redis) is None) == ({replica.id}, False)
        reconcile(redis)
        assert alerts(failing) == ""
    assert agent.next_reports()[replica.id].state == "ready"


@pytest.mark.slow
def test_a_drain_that_was_not_saved_is_not_carried_out(pair, redis, agent, monkeypatch):
    failing, _ = pair

    def resize(self, fleet, live, sized):
        for each in live:
            each.state = ReplicaState.DRAINING
        raise ValueError

    monkeypatch.setattr(ReplicaSetController, "resize", resize)
    reconcile(redis)
    assert len(in_rotation(redis, failing)) == 1
    assert [report.state for report in agent.next_reports().values()] == ["ready"]


@pytest.mark.slow
def test_a_fleet_whose_decisions_are_lost_serves_on_and_stops_no_other(pair, admin, until, redis):
    failing, later = pair
    failing.decisions.all().delete()
    redis.hset(redis_keys.SCALER_STATES, later.id, "damaged")
    decide(admin, later, Proposal(1, "More"))
    until(lambda: states(later) == ["ready"])
    assert "failed to resize it" in alerts(failing)
    assert (states(failing), len(in_rotation(redis, failing)), alerts(later)) == (["ready"], 1, "")


def test_an_outage_is_no_fleets_alert(fleet, redis, monkeypatch):
    def check_rollout(fleet, live):
        raise OperationalError

    monkeypatch.setattr(controller, "check_rollout", check_rollout)
    with pytest.raises(OperationalError):
        reconcile(redis)
    assert alerts(fleet) == ""


def test_a_shape_that_cannot_be_published_is_an_alert_until_it_can(fleet, make_fleet, monkeypatch):
    other, checked = make_fleet("other"), []
    monkeypatch.setattr(publisher, "publish_outcomes", lambda fleet, now: checked.append(fleet))
    with monkeypatch.context() as patch:
        fail_for(patch, fleet, shape_publisher, "publish_shapes")
        tasks._publish_all()
    assert checked == [fleet, other]
    assert [list(each.alerts) for each in Fleet.objects.live()] == [[Alert.CANNOT_PUBLISH], []]
    tasks._publish_all()
    assert alerts(fleet) == ""
