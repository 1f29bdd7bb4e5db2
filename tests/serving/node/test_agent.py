"""The node agent, with the paced replica as its engine."""

import json
import signal
from contextlib import suppress

import httpx2
import psutil
import pytest

from serving.protocol.messages import StartCommand
from serving.system.processes import KnownProcess
from serving.weights import ModelSource
from tests.support.stand_in import COMMAND, tell
from tests.support.waiting import wait_for

LAUNCHED = {"model": ModelSource("/models/paced")}


def start(agent, replica_id="a", **source):
    spec = StartCommand(replica_id=replica_id, fleet_name="chat", slots=2, **source or LAUNCHED)
    agent.tell(start=spec)


def engines():
    return [
        child
        for child in psutil.Process().children()
        if child.status() != "zombie" and COMMAND[-1] in child.cmdline() and "--fork" not in child.cmdline()
    ]


def test_a_replica_is_ready_only_once_it_has_generated_a_token(agent, stand_in):
    server = stand_in(status=503)
    start(agent.start(), url=server.url)
    assert agent.reaches("starting", reason="status 503").first_answer_at is None
    server.tell(status=200)
    assert agent.reaches("ready").model == "paced"
    assert server.seen["body"]["max_tokens"] > 0


def test_a_server_with_several_models_needs_one_named(agent, stand_in):
    server = stand_in(models=["one", "two"])
    start(agent.start(), url=server.url)
    start(agent, "b", url=server.url, upstream_model="two")
    agent.reaches("starting", reason="--upstream-model")
    assert agent.reaches("ready", "b").model == "two"


@pytest.mark.slow
def test_a_start_command_delivered_again_starts_nothing_even_after_the_stop(agent):
    start(agent.start())
    start(agent)
    pid = agent.reaches("ready").pid
    assert [engine.pid for engine in engines()] == [pid]
    agent.tell(stop="a")
    agent.reaches("stopped")
    start(agent)
    start(agent, "b")
    second = agent.reaches("ready", "b")
    assert [engine.pid for engine in engines()] == [second.pid]


def test_a_replica_that_dies_is_reported_with_the_cause(agent):
    start(agent.start())
    start(agent, "b", model=ModelSource("/models/broken"))
    KnownProcess.of(agent.reaches("ready").pid).send(signal.SIGKILL)
    assert "killed by signal 9" in agent.reaches("stopped").reason
    assert "The weights are broken." in agent.reaches("stopped", "b").reason


@pytest.mark.slow
def test_a_failing_replica_is_ejected_and_returns_once_it_answers(agent, stand_in):
    server = stand_in()
    start(agent.start(), url=server.url, upstream_model="paced")
    agent.reaches("ready")
    server.tell(models_status=500, status=502)
    agent.reaches("ejected")
    server.tell(models_status=200, status=503)
    agent.reaches("ejected", reason="status 503")
    server.tell(status=200)
    assert agent.reaches("ready").reason == ""


@pytest.mark.slow
def test_a_replica_that_keeps_failing_is_stopped(agent):
    start(agent.start(unhealthy_timeout_s=0.2))
    tell(agent.reaches("ready").url, models_status=500)
    assert "status 500" in agent.reaches("stopped").reason
    assert engines() == []


@pytest.mark.slow
def test_a_new_agent_adopts_replicas_that_are_ready_or_loading(agent):
    start(agent.start(command=(*COMMAND, "--behaviour", json.dumps({"hang_at": 0}))))
    start(agent, "b")
    first, second = (agent.reaches("starting", name, reason="Loading") for name in "ab")
    agent.stop()
    agent.start()
    for report, name in ((first, "a"), (second, "b")):
        wait_for(lambda url=report.url: release(url))
        assert agent.reaches("ready", name).pid == report.pid
        agent.stop()
        agent.start()
    agent.tell(stop="a")
    agent.reaches("stopped")
    assert [engine.pid for engine in engines()] == [second.pid]


def release(url):
    with suppress(httpx2.ConnectError):
        return tell(url, hang_at=None)


@pytest.mark.slow
def test_replicas_are_told_how_many_share_the_host_and_not_the_sites_secrets(agent, monkeypatch):
    monkeypatch.setenv("REDIS_URL", "redis://:secret@127.0.0.1")
    start(agent.start())
    first = agent.reaches("ready")
    start(agent, "b")
    wait_for(lambda: tell(first.url)["neighbours"] == 2)
    wait_for(lambda: agent.reaches("ready").engine == "one of 2")
    assert "REDIS_URL" not in psutil.Process(first.pid).environ()
