"""Only the node that probes a listed server may mark it."""

import pytest
from django.db.models import F

from fleetops.fleets.controller.dispatch import DRAIN_DEADLINE
from fleetops.fleets.controller.reconcile import reconcile
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.models import Replica
from fleetops.fleets.proposals import Proposal
from serving.protocol import redis_keys, replica_flags
from serving.protocol.replica_flags import ReplicaFlag
from tests.support.fleets import in_rotation, states
from tests.support.waiting import wait_for

pytestmark = pytest.mark.usefixtures("local_node")


@pytest.fixture
def probed(admin, stand_in, until, add_node):
    """A fleet whose one server `local` probes, that server, its replica, and a second node."""
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), urls=[(server := stand_in()).url])
    until(lambda: states(fleet) == ["ready"])
    return fleet, server, fleet.replicas.get(), add_node("far")


def state_at(agent, replica):
    return getattr(agent.reports().get(replica.id), "state", None)


def test_a_server_is_never_marked_as_it_moves_to_another_node_and_back(probed, agent, until, redis):
    fleet, _, replica, far = probed

    def is_probed_only_by(new, old):
        assert (in_rotation(redis, fleet), redis.zrange(redis_keys.REPLICA_FLAGS, 0, -1)) == (
            {replica.id},
            [],
        )
        return (state_at(new, replica), state_at(old, replica)) == ("ready", None)

    for name, new, old in (("far", far, agent), ("local", agent, far)):
        Replica.objects.update(node=name)
        until(lambda new=new, old=old: is_probed_only_by(new, old))
    assert fleet.replicas.count() == 1


@pytest.mark.slow
def test_a_former_owner_that_gets_no_orders_can_neither_set_renew_nor_clear_a_mark(
    probed, agent, redis, monkeypatch
):
    _, server, replica, _ = probed
    monkeypatch.setattr("serving.node.tasks.send", lambda node, told: None)
    Replica.objects.update(node="far")
    reconcile(redis)
    replica_flags.put(redis, ReplicaFlag.OUT, replica.id, 600)
    before = redis.zrange(redis_keys.REPLICA_FLAGS, 0, -1, withscores=True)
    for status, state in ((500, "ejected"), (200, "ready")):
        server.tell(models_status=status)
        agent.reaches(state, replica.id)
        agent.next_reports()
        assert redis.zrange(redis_keys.REPLICA_FLAGS, 0, -1, withscores=True) == before


def test_the_new_owner_marks_a_server_that_fails(probed, until, redis):
    _, server, replica, far = probed
    Replica.objects.update(node="far")
    until(lambda: state_at(far, replica) == "ready")
    server.tell(models_status=500)
    wait_for(lambda: redis.zscore(redis_keys.REPLICA_FLAGS, f"out {replica.id}"))


def test_a_draining_server_that_changes_node_keeps_its_requests_until_the_deadline(
    probed, admin, agent, until, redis
):
    fleet, _, replica, _ = probed
    redis.hset(redis_keys.COUNTS, f"held {replica.id}", 1)
    decide(admin, fleet, Proposal(0, "Off"))
    reconcile(redis)
    Replica.objects.update(node="far")
    until(lambda: state_at(agent, replica) != "ready")
    assert (states(fleet), redis.zrange(redis_keys.REPLICA_FLAGS, 0, -1)) == (["draining"], [])
    Replica.objects.update(left_at=F("left_at") - DRAIN_DEADLINE)
    reconcile(redis)
    assert (states(fleet), redis.zrange(redis_keys.REPLICA_FLAGS, 0, -1)) == ([], [f"evacuated {replica.id}"])
