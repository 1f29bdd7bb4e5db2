"""Each sentence of an alert appears in the state that it describes, and in no other."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.dashboards import remediation
from fleetops.dashboards.alerts import all_alerts
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.metrics.rollups import roll_up
from fleetops.fleets.models import Alert, Node, Sample
from fleetops.fleets.proposals import Proposal
from fleetops.fleets.snapshot import SiteSnapshot
from serving.protocol import redis_keys, routing_table
from serving.router.metrics.key_activity import EarlierQueue
from tests.support.dashboards import page_text, scrape_metrics
from tests.support.waiting import wait_for


def alert_text(fleet):
    """Joins the fleet's alerts, leaving out the site's."""
    found = [each for each in all_alerts(SiteSnapshot([fleet])) if each.fleet]
    return " ".join(
        f"{'Urgent' if each.urgent else 'Warning'}: {each.problem} {each.response}" for each in found
    )


def add_sample(fleet, age_s, **counts):
    at = timezone.now() - timedelta(seconds=age_s)
    times = {"started_at": at - timedelta(seconds=5), "ended_at": at}
    Sample.objects.create(fleet=fleet, busy_slot_s=0, ready_slot_s=0, queue_times={}, **times, **counts)
    roll_up()


@pytest.fixture
def crashing(admin, send_heartbeats):
    send_heartbeats()
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), command="serve {port}")
    for _ in range(6):
        failed = {"state": "stopped", "failed": True, "stopped_at": timezone.now()}
        fleet.replicas.create(key="k", digest=fleet.replica_spec.digest, **failed)
    fleet.alert(Alert.CANNOT_START, "Its replicas cannot start.")
    return fleet


@pytest.fixture
def healthy(fleet, send_heartbeats):
    send_heartbeats()
    for _ in range(2):
        fleet.replicas.create(state="ready")
    return fleet


def test_another_attempt_is_promised_only_while_one_is_due(crashing, redis):
    assert "None is starting. The next attempt is due in" in alert_text(crashing)
    for change, cause in (
        (lambda: crashing.alert(Alert.NO_ROOM, "It is full."), "because no node has room."),
        (lambda: Node.objects.create(name="local", drained=True), "because no node accepts replicas."),
        (lambda: crashing.replicas.create(key="k", node="far"), "from a node that is not reporting."),
        (lambda: crashing.alert(Alert.STEP_FAILED, "It failed."), "While the controller fails"),
        (lambda: redis.delete(redis_keys.CONTROLLER_HEARTBEAT), "until the controller runs again."),
    ):
        change()
        assert (cause in alert_text(crashing), "attempt" in alert_text(crashing)) == (True, False)


def test_an_external_server_is_not_said_to_be_starting(fleet, send_heartbeats):
    send_heartbeats()
    fleet.add_replica(url=fleet.backend.server_urls[0], reason="Connection refused.")
    assert alert_text(fleet).startswith(
        "Urgent: No replica is ready. The fleet is waiting for 1 of its servers to pass a health check. This"
    )


@pytest.mark.parametrize(
    ("queued", "earlier", "words"),
    [
        (90, EarlierQueue(40, 10), "The queue has grown from 40 to 90 in 10 s."),
        (40, EarlierQueue(90, 4), "The queue has shrunk from 90 to 40 in 4 s."),
        (40, EarlierQueue(40, 10), "The queue's length is 40."),
        (40, None, "The queue's length is 40."),
        (1000, EarlierQueue(1000, 10), "The queue is full, at 1,000."),
        (0, None, "The queue is empty."),
    ],
)
def test_a_queue_is_described_by_its_trend(healthy, queued, earlier, words):
    [state] = (site := SiteSnapshot([healthy])).fleets
    state.queued_in_routers, state.earlier_queue = queued, earlier
    assert (
        remediation.for_fleet(site, state)
        == f"The fleet has 2 ready, which is all that its decision allows. {words}"
    )


def test_a_request_that_is_late_now_is_urgent_before_any_has_ended(
    admin, healthy, router, set_routing_table, redis
):
    decide(admin, healthy, Proposal(2, "Why", queue_target_s=0.05))
    set_routing_table()
    waiting = router.send_only()
    wait_for(lambda: alert_text(healthy).startswith("Urgent: A request has been queued for"))
    waiting.close()
    wait_for(lambda: not routing_table.queued(redis, healthy.id))
    assert alert_text(healthy) == ""


def test_refusals_are_urgent_only_while_they_go_on(healthy):
    refusals = {"refused": 50, "late": 50, "errors": {"queue_full": 50}}
    add_sample(healthy, 295 + 60, **refusals)
    add_sample(healthy, 30, **refusals)
    add_sample(healthy, 0)
    words = alert_text(healthy)
    assert ("Urgent" in words, "No request has failed in the last 15 s." in words) == (False, True)
    assert "50 of 50 requests failed in the last five minutes: 50 queue full." in words
    add_sample(healthy, 0, **refusals)
    assert alert_text(healthy).startswith("Urgent: 100 of 100 requests failed")


def test_ejected_replicas_are_counted_right_and_are_not_said_to_be_checked_by_a_silent_node(healthy):
    for _ in range(5):
        healthy.replicas.create(state="ejected", key="k", node="far")
    words = alert_text(healthy)
    assert (words.count("The replica is out of rotation."), "So are 2 more." in words) == (3, True)
    assert ("Nothing checks its health" in words, "It returns" in words) == (True, False)


@pytest.mark.parametrize("kind", [*Alert, "of_a_later_version"])
def test_every_kind_of_alert_is_shown(dashboard, healthy, kind):
    healthy.alert(kind, "Something is amiss.")
    for path in ("/dashboard/", "/dashboard/chat/"):
        assert "Something is amiss." in page_text(dashboard.get(path))
    assert scrape_metrics(dashboard)["alert", "chat", kind] == 1
