import json

import pytest
from asgiref.sync import async_to_sync

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.fleets.controller.reconcile import reconcile
from fleetops.fleets.key_directory import KeyDirectory
from fleetops.fleets.lifecycle import fleet_named
from fleetops.fleets.metrics.samples import take_samples
from serving.protocol import redis_keys
from tests.support.commands import run
from tests.support.http import CLIENT
from tests.support.router import Router


@pytest.fixture
def observed(admin):
    run("fleet add seen --observed")
    return fleet_named("seen")


def test_a_decision_resizes_nothing_and_no_zero_is_measured(observed, redis):
    assert "resizes nothing" in run("decide seen --floor 2 --ceiling 5 --why Busy")
    reconcile(redis)
    take_samples(redis)
    assert [each.count() for each in (observed.replicas, observed.scalings, observed.samples)] == [0, 0, 0]
    assert not redis.hexists(redis_keys.ROUTING_TABLES, observed.id)
    [status] = json.loads(run("status --json"))["fleets"]
    assert [status[name] for name in ("ready", "queued", "replicas", "alerts")] == [None, None, [], {}]


def test_the_router_does_not_list_it_and_says_why_it_takes_no_requests(observed, fleet, admin, redis_server):
    key = create_key(admin, admin, [Scope.INFER])
    callers = async_to_sync(KeyDirectory().__call__)()

    async def directory():
        return callers

    router = Router(redis_server.url, directory)
    try:
        listed = CLIENT.get(f"{router.url}/v1/models", headers={"Authorization": f"Bearer {key}"}).json()
        refused = router.post(key, model="seen")
    finally:
        router.stop()
    assert [card["id"] for card in listed["data"]] == ["chat"]
    assert (refused.status_code, "only observed" in refused.text) == (404, True)


def test_it_can_be_taken_over_at_its_decided_size(observed, redis):
    assert "It now runs here" in run("fleet set seen --url http://127.0.0.1:1/v1")
    assert json.loads(run("status --json"))["fleets"][0]["observation"] is None


def test_the_dashboard_says_how_to_give_it_traffic(observed, admin, client):
    client.force_login(admin)
    page = client.get("/dashboard/seen/").text
    assert ("fleetops import seen FILE" in page, "0 of 1" in page) == (True, False)
