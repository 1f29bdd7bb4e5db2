from functools import partial

import pytest

from fleetops.access.keys import ID_LENGTH, create_key
from fleetops.access.models import Scope
from fleetops.fleets import heartbeat, nodes
from serving.connections import shared_time
from serving.node import reports
from serving.orders import NodeReport


@pytest.fixture
def watching(client, admin):
    client.force_login(admin)
    return client


@pytest.fixture
def make_key(admin):
    return lambda label="": create_key(admin, admin, [Scope.INFER], label=label)[:ID_LENGTH]


@pytest.fixture
def alive(redis, db, monkeypatch):
    """As if the control loop and the keeper had just reported, for as long as a test takes."""
    monkeypatch.setattr(reports, "SILENT_S", 3600)
    monkeypatch.setattr(reports, "read", partial(reports.read, within_s=3600))

    def report(needed=None, node="local", **figures):
        heartbeat.leave(redis, needed or {})
        redis.persist(heartbeat.HEARTBEAT)
        at = shared_time(redis)
        redis.hset(reports.NODES, node, NodeReport(at=at, **figures).model_dump_json())
        assert nodes.look(redis)[node].report

    return report
