"""The control loop, a step at a time, on a real Redis, a real keeper and paced replicas."""

import signal
from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.controller import dispatch
from fleetops.fleets.controller.dispatch import DRAIN_DEADLINE
from fleetops.fleets.controller.reconcile import reconcile
from fleetops.fleets.controller.routing import OUTAGE_WAITED_OUT
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet, remove_fleet
from fleetops.fleets.models import Fleet, Replica
from fleetops.fleets.proposals import Proposal
from fleetops.record.models import Entry, Kind
from serving.node import tasks
from serving.protocol import redis_keys
from serving.protocol.messages import ReplicaState, Task
from serving.system.processes import KnownProcess
from tests.support.dashboards import fleet_status
from tests.support.fleets import alerts, in_rotation, published, states
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_node")]


def test_replicas_enter_rotation_only_when_ready_and_their_cold_start_is_published_once(
    launched, redis, until, admin
):
    fleet = launched(2)
    reconcile(redis)
    assert (states(fleet), in_rotation(redis, fleet)) == (["starting"] * 2, set())
    until(lambda: states(fleet) == ["ready"] * 2)
    assert in_rotation(redis, fleet) == {replica.id for replica in fleet.replicas.all()}
    slowest = max(replica.cold_start_s for replica in fleet.replicas.all())
    decide(admin, fleet, Proposal(3, "More"))
    until(lambda: states(fleet) == ["ready"] * 3)
    content = Entry.objects.get(body__kind=Kind.COLD_START).content
    figures = {figure["name"]: (figure["value"], figure["source"]) for figure in content["figures"]}
    assert (figures["Completed"], figures["Slowest"]) == ((2, "measured"), (round(slowest, 2), "measured"))


def test_the_configuration_follows_the_device_that_replicas_report(launched, until):
    fleet = launched(1)
    until(lambda: states(fleet) == ["ready"])
    configurations = [
        entry.content for entry in Entry.objects.filter(body__kind=Kind.CONFIGURATION).order_by("seq")
    ]
    assert [(each["author"]["type"], each["device"] == "paced") for each in configurations] == [
        ("person", False),
        ("site", True),
    ]


def test_an_outside_servers_model_is_logged_once_without_its_path(admin, stand_in, until, redis):
    fleet = add_fleet(
        admin, "chat", Proposal(1, "Why"), urls=[stand_in(models=["/srv/secret/llama.gguf"]).url]
    )
    until(lambda: states(fleet) == ["ready"])
    reconcile(redis)
    configurations = Entry.objects.filter(body__kind=Kind.CONFIGURATION).order_by("seq")
    assert [entry.content["model"] for entry in configurations] == [None, "llama.gguf"]


@pytest.mark.parametrize(("setting", "value"), [("slots", 3), ("kv_cache_bytes", 2**30)])
def test_new_settings_replace_the_replicas_without_dropping_below_the_decision(
    launched, redis, until, admin, setting, value
):
    fleet = launched(2)
    until(lambda: states(fleet) == ["ready"] * 2)
    configure(admin, fleet, FleetSettings(**{setting: value}))

    def replaced():
        assert len(in_rotation(redis, fleet)) in (2, 3)
        return [(each.state, each.spec[setting]) for each in fleet.replicas.live()] == [("ready", value)] * 2

    until(replaced)
    assert fleet.replicas.count() == 4


def test_a_killed_replica_is_replaced(launched, redis, until):
    fleet = launched(2)
    until(lambda: states(fleet) == ["ready"] * 2)
    victim = fleet.replicas.first()
    KnownProcess.of(victim.pid).send(signal.SIGKILL)
    until(lambda: victim.id not in in_rotation(redis, fleet) and states(fleet) == ["ready"] * 2)
    assert fleet.replicas.count() == 3


def test_starting_replicas_are_removed_first_then_the_idlest(launched, redis, until, admin):
    fleet = launched(2)
    until(lambda: states(fleet) == ["ready"] * 2)
    busy, idle = fleet.replicas.live()
    redis.hset(redis_keys.COUNTS, f"held {busy.id}", 1)
    for replicas, expected in ((3, {busy.id, idle.id}), (2, {busy.id, idle.id}), (1, {busy.id})):
        decide(admin, fleet, Proposal(replicas, "Why"))
        reconcile(redis)
        assert in_rotation(redis, fleet) == expected
    until(lambda: states(fleet) == ["ready"])


@pytest.mark.parametrize("ending", ["its work ends", "the deadline passes"])
def test_a_draining_replica_runs_until(launched, redis, until, admin, agent, ending):
    fleet = launched(1)
    until(lambda: states(fleet) == ["ready"])
    replica = fleet.replicas.get()
    process = KnownProcess.of(replica.pid)
    redis.hset(redis_keys.COUNTS, f"held {replica.id}", 1)
    remove_fleet(admin, fleet, "Done")
    reconcile(redis)
    assert agent.next_reports()[replica.id].state == "ready"
    assert (states(fleet), in_rotation(redis, fleet)) == (["draining"], set())
    if ending == "its work ends":
        redis.delete(redis_keys.COUNTS)
    else:
        Replica.objects.update(left_at=F("left_at") - DRAIN_DEADLINE)
    until(lambda: states(fleet) == [])
    assert not process.is_running()
    assert not fleet.replicas.get().failed


def test_a_silent_node_changes_nothing(launched, redis, until, agent):
    fleet = launched(1)
    until(lambda: states(fleet) == ["ready"])
    agent.stop()
    redis.flushall()
    reconcile(redis)
    assert in_rotation(redis, fleet) == {fleet.replicas.get().id}


def test_a_replica_that_the_site_does_not_know_is_stopped(launched, until):
    fleet = launched(1)
    until(lambda: states(fleet) == ["ready"])
    stray = KnownProcess.of(fleet.replicas.get().pid)
    fleet.replicas.all().delete()
    until(lambda: not stray.is_running() and states(fleet) == ["ready"])


def test_failed_starts_back_off_and_keep_their_cause(launched, redis, until):
    fleet = launched(4, "broken")
    until(lambda: fleet.replicas.filter(failed=True).count() >= 4 and states(fleet) == [])
    tried = fleet.replicas.count()
    reconcile(redis)
    assert fleet.replicas.count() == tried
    assert "The weights are broken." in fleet.replicas.first().reason
    assert published(redis, fleet).down
    Replica.objects.update(stopped_at=F("stopped_at") - timedelta(minutes=1))
    Fleet.objects.update(created_at=F("created_at") - timedelta(minutes=1))
    reconcile(redis)
    assert states(fleet) == ["starting"]


def test_a_listed_server_that_stays_down_gives_way_to_a_spare(admin, stand_in, until):
    down, spare = stand_in(status=503), stand_in()
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), urls=[down.url, spare.url])
    until(lambda: states(fleet) == ["ready"])
    assert fleet.replicas.live().get().url == spare.url
    assert not Entry.objects.filter(body__kind=Kind.COLD_START).exists()


def test_a_spare_stands_in_for_an_ejected_server_until_that_returns(admin, stand_in, until, redis, agent):
    agent.stop()
    agent.start(unhealthy_timeout_s=600)
    servers = [stand_in(), stand_in()]
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), urls=[each.url for each in servers])
    until(lambda: states(fleet) == ["ready"])
    servers[0].tell(models_status=503)
    until(lambda: states(fleet) == ["ejected", "ready"])
    servers[0].tell(models_status=200)
    until(lambda: states(fleet) == ["ready"])


def test_a_fleet_that_cannot_start_says_so_loudly(launched, until):
    fleet = launched(1, "broken")
    until(lambda: "cannot start. Its process exited with status 1. The weights are broken." in alerts(fleet))


def test_a_replica_that_dies_while_redis_is_down_is_gone_once_it_returns(launched, redis_server, until):
    fleet = launched(2)
    until(lambda: states(fleet) == ["ready"] * 2)
    victim = fleet.replicas.first()
    redis_server.stop()
    KnownProcess.of(victim.pid).send(signal.SIGKILL)
    redis_server.start()
    until(lambda: victim.id not in in_rotation(redis_server.client, fleet) and states(fleet) == ["ready"] * 2)
    assert fleet.replicas.count() == 3


def test_a_draining_replica_is_not_taken_for_idle_just_after_an_outage(launched, redis, until, admin, agent):
    fleet = launched(1)
    until(lambda: states(fleet) == ["ready"])
    decide(admin, fleet, Proposal(0, "Off"))
    redis.hset(redis_keys.ADMISSION_STATE, "back_at", redis.time()[0] + 3600)
    reconcile(redis)
    assert [report.state for report in agent.next_reports().values()] == ["ready"]


def test_each_ejection_is_kept_once_with_its_reason(admin, stand_in, until, redis, agent):
    server = stand_in()
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), urls=[server.url])
    until(lambda: states(fleet) == ["ready"])
    for count in (1, 2):
        server.tell(models_status=500)
        wait_for(lambda count=count: len(next(iter(agent.reports().values())).ejections) == count)
        server.tell(models_status=200)
        wait_for(lambda: next(iter(agent.reports().values())).state == "ready")
    reconcile(redis)
    reconcile(redis)
    status = fleet_status(fleet)
    assert [each.reason for each in status.ejections] == ["It answers a probe with status 500."] * 2


def test_a_server_is_probed_with_its_own_key_and_task(admin, stand_in, until, redis, monkeypatch):
    server = stand_in(key="theirs", paths=["/v1/embeddings"])
    fleet = add_fleet(
        admin, "chat", Proposal(1, "Why"), urls=[server.url], upstream_keys=["old"], task=Task.EMBED
    )
    until(lambda: "--upstream-key-file" in fleet.replicas.live().get().reason)
    assert not published(redis, fleet).down
    later = timezone.now() + OUTAGE_WAITED_OUT
    with monkeypatch.context() as patch:
        patch.setattr(timezone, "now", lambda: later)
        until(lambda: published(redis, fleet).down)
    configure(admin, fleet, FleetSettings(), upstream_keys=["theirs\r\n"])
    until(lambda: states(fleet) == ["ready"])
    assert not any("theirs" in str(entry.content) for entry in Entry.objects.all())


def test_a_node_gets_one_message_a_step_however_many_orders(admin, stand_in, until, redis, monkeypatch):
    server, sent, send = stand_in(), [], tasks.send
    monkeypatch.setattr(tasks, "send", lambda node, told: sent.append(told) or send(node, told))
    monkeypatch.setattr(dispatch, "STARTS_A_STEP", 3)
    fleets = [add_fleet(admin, f"chat-{n}", Proposal(1, "Why"), urls=[server.url]) for n in range(5)]
    reconcile(redis)
    assert [len(told.start) for told in sent] == [3]
    until(lambda: [states(fleet) for fleet in fleets] == [["ready"]] * 5)
    sent.clear()
    reconcile(redis)
    assert sent == []


def test_a_replica_that_is_killed_as_it_drains_has_failed(launched, agent, until):
    fleet = launched(1)
    until(lambda: states(fleet) == ["ready"])
    replica = fleet.replicas.get()
    replica.move_to(ReplicaState.DRAINING, "Its node is drained.")
    KnownProcess.of(replica.pid).send(signal.SIGKILL)
    agent.reaches("stopped", replica.id)
    until(lambda: fleet.replicas.filter(id=replica.id, state="stopped", failed=True).exists())
    assert list(replica.events.order_by("id").values_list("kind", "reason")) == [
        ("drain", "Its node is drained."),
        ("failure", "Its process was killed by signal 9."),
    ]
