import pytest

from fleetops.access.keys import ID_LENGTH, create_key
from fleetops.access.models import Scope
from fleetops.fleets.controller import heartbeat, nodes
from serving.protocol import node_reports, redis_keys, routing_table
from serving.protocol.messages import NodeReport
from serving.protocol.redis_clients import shared_time
from serving.protocol.routing_table import RoutingConfig, RoutingTable, Target
from serving.router.auth import Caller, KeyLimits, Route, key_digest
from tests.support.router import Router


@pytest.fixture
def dashboard(client, admin):
    """A client that is logged in as an admin."""
    client.force_login(admin)
    return client


@pytest.fixture
def make_key(admin):
    return lambda label="": create_key(admin, admin, [Scope.INFER], label=label)[:ID_LENGTH]


@pytest.fixture
def keys(make_key):
    """Key ids by label. The `router` fixture accepts a label in place of the key."""
    return {label: make_key(label) for label in ("good", "other", "limited")}


@pytest.fixture
def router(redis_server, fleet, keys):
    routes = {"chat": Route(fleet.id, "chat", 1, switched_off=False)}
    limits = {"limited": KeyLimits(requests=1)}
    callers = {key_digest(label): Caller(key, True, routes, limits.get(label)) for label, key in keys.items()}

    async def directory():
        return callers

    yield (started := Router(redis_server.url, directory))
    started.stop()


@pytest.fixture
def set_routing_table(redis, fleet):
    def publish(*replicas, down=False, **rules):
        targets = [Target(f"r{n}", each.url, "paced", 1) for n, each in enumerate(replicas)]
        routing_table.publish(redis, fleet.id, RoutingTable(targets, RoutingConfig(**rules), down=down))

    return publish


@pytest.fixture
def send_heartbeats(redis, db, monkeypatch):
    """Returns a function that sends the controller's and a node's heartbeats, which then never expire."""
    monkeypatch.setattr(node_reports, "REPORT_TIMEOUT_S", 3600)

    def report(needed=None, node="local", **figures):
        heartbeat.publish(redis, needed or {})
        redis.persist(redis_keys.CONTROLLER_HEARTBEAT)
        at = shared_time(redis)
        redis.hset(redis_keys.NODE_REPORTS, node, NodeReport(at=at, **figures).model_dump_json())
        assert nodes.read_nodes(redis)[node].report

    return report
