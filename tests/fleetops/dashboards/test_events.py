import json
import re
from importlib import import_module

import pytest
from django.apps import apps
from django.utils import timezone

from fleetops.fleets.controller.reconcile import record_shutdown
from fleetops.fleets.metrics.rollups import roll_up
from fleetops.fleets.operations import operate
from serving.protocol.messages import ReplicaState
from tests.support.commands import run
from tests.support.dashboards import page_text


@pytest.mark.parametrize("span", ["5m", "7d"])
def test_kills_drains_restarts_and_stops_are_listed_and_marked(dashboard, admin, fleet, span):
    killed, drained, restarted = (fleet.replicas.create(state="ready", key="k") for _ in range(3))
    killed.failed = True
    killed.move_to(ReplicaState.STOPPED, "Signal 9.")
    for state in (ReplicaState.DRAINING, ReplicaState.DRAINING, ReplicaState.STOPPED):
        drained.move_to(state, "admin drained it.")
    operate(admin, restarted, "restart")
    record_shutdown()
    roll_up()
    words = page_text(dashboard.get(f"/dashboard/chat/charts/?range={span}"))
    assert re.findall(r"\d\d (failure|drain|restart|stop) (\w+) ([^.]+)", words) == [
        ("stop", restarted.id, "The site was shut down"),
        ("restart", restarted.id, "admin restarted it"),
        ("drain", drained.id, "admin drained it"),
        ("failure", killed.id, "Signal 9"),
    ]
    assert "failures 1 restarts 1 drains 1" in words
    [status] = json.loads(run("status --json"))["fleets"]
    assert [each["kind"] for each in status["events"]] == ["stop", "restart", "drain"]


def test_many_drains_at_once_do_not_push_their_cause_off_the_list(dashboard, fleet):
    fleet.scalings.create(before=30, after=0, reason="It is idle.", readings={})
    for _ in range(30):
        fleet.replicas.create(state="ready").move_to(ReplicaState.DRAINING, "Fewer.")
    fleet.replica_events.update(at=fleet.replica_events.latest("at").at)
    words = page_text(dashboard.get("/dashboard/chat/charts/"))
    assert ("drain 30 replicas Fewer." in words, "It is idle." in words) == (True, True)


def test_an_upgrade_gives_earlier_failures_their_events(dashboard, fleet):
    for failed, reason in ((True, "It crashed."), (False, "It was spare.")):
        fleet.replicas.create(state="stopped", failed=failed, stopped_at=timezone.now(), reason=reason)
    import_module("fleetops.fleets.migrations.0009_fill_in_failures").fill_in(apps, None)
    words = page_text(dashboard.get("/dashboard/chat/charts/"))
    assert ("It crashed." in words, "It was spare." in words) == (True, False)
