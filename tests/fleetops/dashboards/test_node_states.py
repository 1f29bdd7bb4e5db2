"""The commands, the pages and /metrics read one snapshot, so they must agree about a node."""

import io
import json
import re
from contextlib import suppress
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.fleets import snapshot
from fleetops.fleets.controller import heartbeat, nodes
from fleetops.fleets.models import Node
from fleetops.fleets.snapshot import Outage
from serving.protocol import redis_keys
from serving.protocol.messages import NodeReport, StandbyReport
from tests.support.commands import run
from tests.support.dashboards import page_text, scrape_metrics

NOW = 1.8e9


@pytest.fixture
def report(redis, fleet, monkeypatch):
    """Publishes a report of a given age. Redis's clock stands still, so the age stays exact."""
    for module in (nodes, snapshot):
        monkeypatch.setattr(module, "shared_time", lambda _: NOW)
    heartbeat.publish(redis, {})
    redis.persist(redis_keys.CONTROLLER_HEARTBEAT)
    standbys = {fleet.replica_spec.setup: StandbyReport(ready=True)}
    return lambda node, age_s: redis.hset(
        redis_keys.NODE_REPORTS, node, NodeReport(at=NOW - age_s, standbys=standbys).model_dump_json()
    )


def doctors_findings():
    with suppress(Refusal):
        call_command("doctor", "--json", stdout=(output := io.StringIO()))
    return " ".join(each["text"] for each in json.loads(output.getvalue())["findings"])


def assert_outage_everywhere(client, outage):
    assert json.loads(run("status --json"))["outage"] == outage
    ready = client.get("/readyz")
    assert (ready.status_code, ready.text.strip()) == ((503, outage) if outage else (200, "ok"))
    for path in ("/dashboard/", "/nodes/"):
        assert (Outage.NODE_AGENT in page_text(client.get(path))) == bool(outage)


@pytest.mark.parametrize(
    ("node", "age_s", "lost", "state", "outage"),
    [
        ("local", 2.9, False, "ready", None),
        ("local", 3.1, False, "silent", None),
        ("local", 10.1, False, "silent", Outage.NODE_AGENT),
        ("local", 3600, True, "lost", Outage.NODE_AGENT),
        ("local", -60, False, "silent", None),
        ("far", 60, False, "silent", None),
    ],
)
def test_every_reader_agrees_at_each_age_of_the_last_report(
    dashboard, report, node, age_s, lost, state, outage
):
    Node.objects.create(name=node, lost=lost)
    report(node, age_s)
    status = json.loads(run("status --json"))
    [exported] = [
        name[2] for name, value in scrape_metrics(dashboard).items() if name[0] == "node_state" and value
    ]
    states = {
        "status": status["nodes"][0]["state"],
        "node list": json.loads(run("node list --json"))["nodes"][0]["state"],
        "doctor": re.search(rf"\b{node} is (\w+)", doctors_findings())[1],
        "page": re.search(r'class="state (\w+)', dashboard.get("/nodes/").text)[1],
        "metrics": exported,
    }
    assert states == dict.fromkeys(states, state)
    assert bool(status["fleets"][0]["standbys"]) == (state == "ready")
    assert_outage_everywhere(dashboard, outage)


@pytest.mark.parametrize(("lost", "outage"), [(False, Outage.NODE_AGENT), (True, None)])
def test_a_local_node_with_no_report_is_an_outage_until_it_is_lost(dashboard, report, lost, outage):
    Node.objects.create(name="local", lost=lost, silent_since=timezone.now() - timedelta(minutes=1))
    assert_outage_everywhere(dashboard, outage)
