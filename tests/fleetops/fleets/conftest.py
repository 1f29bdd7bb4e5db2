from contextlib import ExitStack

import pytest

from fleetops.fleets.configuration import FleetSettings
from fleetops.fleets.controller.reconcile import reconcile
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.home import Home
from serving.node import tasks
from serving.protocol import routing_table
from tests.support.node_agent import RunningAgent
from tests.support.stand_in import empty_model
from tests.support.waiting import wait_for


@pytest.fixture
def agents(monkeypatch):
    """By node. Their orders come straight from the control loop; the tests of a whole site have Celery."""
    running = {}
    monkeypatch.setattr(routing_table, "SETTLE_S", 0.2)
    monkeypatch.setattr(tasks, "send", lambda node, told: tasks.send_to_agent(running[node].socket, told))
    return running


@pytest.fixture
def local_node(agent, agents):
    agents["local"] = agent.start(unhealthy_timeout_s=1)


@pytest.fixture
def add_node(agents, redis_server, tmp_path):
    with ExitStack() as started:

        def add(name, **settings):
            (home := Home(tmp_path / name)).create()
            agents[name] = RunningAgent(home, redis_server.url, name, **settings)
            started.callback(agents[name].close)
            return agents[name].start(unhealthy_timeout_s=1)

        yield add


@pytest.fixture
def launched(admin, tmp_path):
    def add(replicas, folder_name="paced", ceiling=None, **choices):
        first, model = Proposal(replicas, "Why", ceiling=ceiling), str(empty_model(tmp_path / folder_name))
        return add_fleet(admin, "chat", first, model=model, settings=FleetSettings(standby=False, **choices))

    return add


@pytest.fixture
def until(redis):
    return lambda condition: wait_for(lambda: reconcile(redis) or condition())
