"""Several nodes, each a real keeper."""

import signal
from collections import Counter

import pytest
from django.db.models import F

from fleetops.access.models import Scope
from fleetops.access.permissions import Denied
from fleetops.fleets.configuration import FleetSettings
from fleetops.fleets.controller.nodes import MAX_UNCHECKED, set_drained
from fleetops.fleets.controller.reconcile import reconcile, record_shutdown
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.models import Node
from fleetops.fleets.proposals import Proposal
from serving.protocol import redis_keys
from serving.system.processes import KnownProcess
from tests.support.fleets import alerts, in_rotation, states
from tests.support.nvml import fake_gpus
from tests.support.stand_in import paced_command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_node")]


def spread(fleet):
    return Counter(f"{replica.node} {replica.state}" for replica in fleet.replicas.live())


@pytest.fixture
def pair(launched, add_node, until):
    """A fleet with a replica on each of two nodes, and the far one's keeper and process."""
    far, fleet = add_node("far"), launched(2)
    until(lambda: spread(fleet) == {"far ready": 1, "local ready": 1})
    return fleet, far, KnownProcess.of(fleet.replicas.get(node="far").pid)


def test_a_drained_nodes_replicas_are_replaced_before_they_stop(pair, admin, until, redis, make_user):
    fleet, _, process = pair
    with pytest.raises(Denied):
        set_drained(make_user("maria", Scope.OPERATE, fleet), "far", drained=True)
    set_drained(admin, "far", drained=True)

    def moved():
        assert len(in_rotation(redis, fleet)) == 2
        return spread(fleet) == {"local ready": 2}

    until(moved)
    assert not process.is_running()


def test_replicas_with_nowhere_to_go_serve_on_until_their_node_stops(pair, admin, until):
    fleet, far, _ = pair
    for name in ("far", "local"):
        set_drained(admin, name, drained=True)
    until(lambda: "far (like 1 more) is drained" in alerts(fleet))
    assert states(fleet) == ["ready"] * 2
    far.tell(leave=True)
    until(lambda: spread(fleet) == {"local ready": 1})


def test_a_lost_nodes_replicas_are_replaced_and_when_it_returns_the_surplus_drains(pair, until, redis):
    fleet, far, process = pair
    far.stop()
    process.send(signal.SIGSTOP)
    until(lambda: spread(fleet) == {"far ejected": 1, "local ready": 2})
    assert redis.zscore(redis_keys.REPLICA_FLAGS, f"evacuated {fleet.replicas.get(node='far').id}")
    process.send(signal.SIGCONT)
    far.start()
    until(lambda: spread(fleet) == {"far ready": 1, "local ready": 1})
    assert process.is_running()


def test_a_silent_node_whose_replicas_answer_serves_on_until_they_are_replaced(pair, until, redis):
    fleet, far, process = pair
    far.stop()
    for _ in range(3):
        reconcile(redis)
    assert spread(fleet) == {"far ready": 1, "local ready": 1}
    redis.hset(redis_keys.COUNTS, f"held {fleet.replicas.get(node='far').id}", 1)
    Node.objects.update(silent_since=F("silent_since") - MAX_UNCHECKED)
    until(lambda: spread(fleet) == {"far draining": 1, "local ready": 2})
    for _ in range(3):
        reconcile(redis)
    assert spread(fleet)["far draining"] == 1
    redis.delete(redis_keys.COUNTS)
    until(lambda: spread(fleet) == {"local ready": 2})
    far.start()
    until(lambda: not process.is_running())


def test_a_site_that_is_stopped_leaves_other_nodes_replicas_to_its_next_run(pair, until):
    fleet, _, process = pair
    record_shutdown()
    until(lambda: spread(fleet) == {"far ready": 1, "local ready": 1})
    assert process.is_running()


def test_commands_go_only_to_nodes_that_allow_them_and_take_free_gpus(admin, add_node, until, monkeypatch):
    fake_gpus(monkeypatch, 3)
    add_node("wary", allow_commands=False)
    until(lambda: Node.objects.count() == 2)
    fleet = add_fleet(
        admin, "chat", Proposal(2, "Why"), command=paced_command(), settings=FleetSettings(gpus=2)
    )
    until(lambda: spread(fleet) == {"local ready": 1})
    assert "local has 1 of its 3 GPUs free; wary was started without --allow-commands" in alerts(fleet)


@pytest.mark.parametrize("how", ["stops", "is killed"])
def test_a_listed_server_stays_in_rotation_while_another_node_takes_over_its_probes(
    add_node, agent, stand_in, admin, until, redis, monkeypatch, how
):
    monkeypatch.setattr("fleetops.fleets.controller.nodes.LOST_AFTER", MAX_UNCHECKED * 0)
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), urls=[stand_in().url])
    until(lambda: spread(fleet) == {"local ready": 1})
    far, replica = add_node("far"), fleet.replicas.get()
    agent.tell(leave=True) if how == "stops" else agent.stop()

    def is_taken_over():
        assert in_rotation(redis, fleet) == {replica.id}
        return getattr(far.report().replicas.get(replica.id), "state", None) == "ready"

    until(is_taken_over)
    assert spread(fleet) == {"far ready": 1}
