"""Each sentence, in the state that it claims and in the states that it must not."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.dashboards import remediation
from fleetops.dashboards.alerts import alerts_in
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.metrics.rollups import roll_up
from fleetops.fleets.models import Alert, Node, Sample
from fleetops.fleets.proposals import Proposal
from fleetops.fleets.snapshot import SiteSnapshot
from serving.protocol import redis_keys, routing_table
from serving.router.metrics.key_activity import EarlierQueue
from tests.support.dashboards import scraped, words_of
from tests.support.waiting import wait_for


def said(fleet):
    """Of the fleet, and not of the site."""
    found = [each for each in alerts_in(SiteSnapshot([fleet]), with_nodes=False) if each.fleet]
    return " ".join(f"{'Urgent' if each.urgent else 'Warning'}: {each.what} {each.doing}" for each in found)


def add_sample(fleet, age_s, **counts):
    at = timezone.now() - timedelta(seconds=age_s)
    times = {"started_at": at - timedelta(seconds=5), "ended_at": at}
    Sample.objects.create(fleet=fleet, busy_slot_s=0, ready_slot_s=0, queue_times={}, **times, **counts)
    roll_up()


@pytest.fixture
def crashing(admin, alive):
    alive()
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), command="serve {port}")
    for _ in range(6):
        failed = {"state": "stopped", "failed": True, "stopped_at": timezone.now()}
        fleet.replicas.create(key="k", digest=fleet.replica_spec.digest, **failed)
    fleet.alert(Alert.CANNOT_START, "Its replicas cannot start.")
    return fleet


@pytest.fixture
def healthy(fleet, alive):
    alive()
    for _ in range(2):
        fleet.replicas.create(state="ready")
    return fleet


def test_another_attempt_is_promised_only_while_one_is_due(crashing, redis):
    assert "None is starting. The next attempt is due in" in said(crashing)
    for change, cause in (
        (lambda: crashing.alert(Alert.NO_ROOM, "It is full."), "because no node has room."),
        (lambda: Node.objects.create(name="local", drained=True), "because no node takes replicas."),
        (lambda: crashing.replicas.create(key="k", node="far"), "from a node that does not report."),
        (lambda: crashing.alert(Alert.STEP_FAILED, "It failed."), "While its control step fails"),
        (lambda: redis.delete(redis_keys.CONTROLLER_HEARTBEAT), "until the control loop runs again."),
    ):
        change()
        assert (cause in said(crashing), "attempt" in said(crashing)) == (True, False)


def test_a_server_that_runs_elsewhere_is_not_said_to_be_starting(fleet, alive):
    alive()
    fleet.add_replica(url=fleet.backend.server_urls[0], reason="Connection refused.")
    assert said(fleet).startswith(
        "Urgent: No replica is ready. It waits for 1 of its servers to pass a health check. This"
    )


@pytest.mark.parametrize(
    ("queued", "earlier", "words"),
    [
        (90, EarlierQueue(40, 10), "Its queue has grown from 40 to 90 in 10 s."),
        (40, EarlierQueue(90, 4), "Its queue has shrunk from 90 to 40 in 4 s."),
        (40, EarlierQueue(40, 10), "Its queue holds 40."),
        (40, None, "Its queue holds 40."),
        (1000, EarlierQueue(1000, 10), "Its queue is full, at 1,000."),
        (0, None, "Its queue is empty."),
    ],
)
def test_a_queue_is_described_by_what_it_has_done(healthy, queued, earlier, words):
    [own] = (scene := SiteSnapshot([healthy])).fleets
    own.queued, own.earlier_queue = queued, earlier
    assert (
        remediation.of_the_fleet(scene, own)
        == f"It has 2 ready, which is all that its decision allows. {words}"
    )


def test_a_request_that_is_late_now_is_urgent_before_any_has_ended(admin, healthy, router, rotate, redis):
    decide(admin, healthy, Proposal(2, "Why", queue_target_s=0.05))
    rotate()
    waiting = router.send_only()
    wait_for(lambda: said(healthy).startswith("Urgent: A request has been queued for"))
    waiting.close()
    wait_for(lambda: not routing_table.queued(redis, healthy.id))
    assert said(healthy) == ""


def test_refusals_are_urgent_only_while_they_go_on(healthy):
    refusals = {"refused": 50, "late": 50, "errors": {"queue_full": 50}}
    add_sample(healthy, 295 + 60, **refusals)
    add_sample(healthy, 30, **refusals)
    add_sample(healthy, 0)
    words = said(healthy)
    assert ("Urgent" in words, "None has failed in the last 15 s." in words) == (False, True)
    assert "50 of the last five minutes' 50 requests failed: 50 queue full." in words
    add_sample(healthy, 0, **refusals)
    assert said(healthy).startswith("Urgent: 100 of the last five minutes' 100 requests failed")


def test_ejected_replicas_are_counted_right_and_are_not_said_to_be_checked_by_a_silent_node(healthy):
    for _ in range(5):
        healthy.replicas.create(state="ejected", key="k", node="far")
    words = said(healthy)
    assert (words.count("It is out of rotation."), "So are 2 more." in words) == (3, True)
    assert ("Nothing checks its health" in words, "It returns" in words) == (True, False)


@pytest.mark.parametrize("kind", [*Alert, "of_a_later_version"])
def test_every_kind_of_alert_is_shown(watching, healthy, kind):
    healthy.alert(kind, "Something is amiss.")
    for path in ("/dashboard/", "/dashboard/chat/"):
        assert "Something is amiss." in words_of(watching.get(path))
    assert scraped(watching)["alert", "chat", kind] == 1
