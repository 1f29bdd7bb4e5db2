"""The command runtime: replicas that run a fleet's own command, behind the auth proxy."""

import errno
import shlex
import signal
import sys

import psutil
import pytest

from serving.node import state_file
from serving.node.agent import COMMAND_LIFETIME_S
from serving.protocol import log_tails, redis_keys
from serving.protocol.messages import StartCommand
from serving.system import files
from serving.system.processes import KnownProcess
from tests.support.http import CLIENT, HELLO, send_only
from tests.support.node_agent import RunningAgent
from tests.support.nvml import fake_gpus
from tests.support.stand_in import paced_command
from tests.support.waiting import wait_for

KEY = {"Authorization": "Bearer its-key"}


def spec(command=None, **more):
    words = shlex.split(command or paced_command())
    return StartCommand(
        **{"replica_id": "a", "fleet_name": "chat", "key": "its-key", "command": words} | more
    )


def python(code):
    return shlex.join([sys.executable, "-c", code])


def tell(report, **behaviour):
    return CLIENT.post(report.url.removesuffix("/v1") + "/tell", json=behaviour, headers=KEY).json()


def test_only_a_caller_with_the_key_gets_through_and_its_disconnect_reaches_the_server(agent):
    agent.start().tell(start=spec())
    report = agent.reaches("ready")
    for headers in ({}, {"Authorization": "Bearer other"}):
        assert CLIENT.get(f"{report.url}/models", headers=headers).status_code == 401
    tell(report, hang_at=1)
    caller = send_only(f"{report.url}/chat/completions", {"model": "paced", "messages": HELLO}, "its-key")
    wait_for(lambda: tell(report)["running"] == 1)
    caller.close()
    wait_for(lambda: tell(report)["running"] == 0)


def test_a_start_is_measured_and_the_phases_that_the_server_does_not_report_are_unknown(agent):
    agent.start().tell(start=spec(paced_command(start_s=0.3)))
    start = agent.reaches("ready").cold_start
    assert start.seconds > 0.3
    assert [phase for phase, seconds in start.phases.items() if seconds is not None] == ["placement"]


def test_it_gets_its_gpus_and_the_hubs_settings_but_not_redis(agent, monkeypatch):
    gpus = fake_gpus(monkeypatch, 3)
    for name in ("HF_TOKEN", "HF_HOME", "REDIS_URL"):
        monkeypatch.setenv(name, "inherited")
    agent.start().tell(start=spec(gpu_ids=[gpus[2].id, gpus[0].id]))
    agent.tell(start=spec(replica_id="b"))
    own, other = (psutil.Process(agent.reaches("ready", name).pid).environ() for name in "ab")
    assert (own["CUDA_VISIBLE_DEVICES"], other["CUDA_VISIBLE_DEVICES"]) == ("2,0", "")
    assert (own["HF_TOKEN"], own["HF_HOME"], "REDIS_URL" in own) == ("inherited", "inherited", False)


@pytest.mark.slow
@pytest.mark.parametrize("used_by", ["its process", "a process that the driver knows by another id"])
def test_it_has_not_stopped_until_its_gpu_memory_is_back(agent, monkeypatch, used_by):
    [gpu] = fake_gpus(monkeypatch, 1)
    agent.start().tell(start=spec(gpu_ids=[gpu.id]))
    process = KnownProcess.of(agent.reaches("ready").pid)
    if used_by == "its process":
        gpu.users = [process.pid]
    else:
        gpu.free = 0
    agent.tell(stop="a")
    wait_for(lambda: not process.is_running())
    assert agent.next_reports()["a"].state == "draining"
    gpu.users, gpu.free = [], gpu.total
    agent.reaches("stopped")


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["stopped", "killed"])
def test_its_children_end_with_it_even_in_sessions_of_their_own(agent, ending):
    spawn = (
        "import subprocess as s; s.Popen(['sleep', '600']); s.Popen(['sleep', '600'], start_new_session=True)"
    )
    then = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    agent.start().tell(start=spec(f"{python(f'{spawn}; {then}')} {paced_command()}"))
    leader = psutil.Process(agent.reaches("ready").pid)
    children = [KnownProcess.of(child.pid) for child in leader.children()]
    assert len(children) == 3
    agent.tell(stop="a") if ending == "stopped" else KnownProcess.of(leader.pid).send(signal.SIGKILL)
    agent.reaches("stopped")
    assert not any(child.is_running() for child in children)


def test_a_server_finds_the_tools_beside_it(agent, tmp_path):
    for name, line in (("server", "ninja; exit 1"), ("ninja", "echo Built.")):
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    agent.start().tell(start=spec(str(tmp_path / "server")))
    assert agent.reaches("stopped").log == "Built."


def test_a_failed_start_keeps_its_last_lines_without_its_secrets(agent, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    agent.start().tell(
        start=spec(python("import sys; print('{key} hf_secret', flush=True); sys.exit('No.')"))
    )
    agent.tell(start=spec("no-such-engine", replica_id="b"))
    agent.tell(start=spec(paced_command(start_s=600), replica_id="c", timeout_s=0.3))
    report = agent.reaches("stopped")
    assert (report.reason, report.log) == ("Its process exited with status 1. No.", "[secret] [secret]\nNo.")
    agent.reaches("stopped", "b", "Cannot run no-such-engine")
    agent.reaches("stopped", "c", "--start-timeout of 0.3 s")


def test_the_sites_own_node_runs_only_commands_that_the_site_has_sealed(home, redis_server):
    home.secret_key.write_text("the site's")
    agent = RunningAgent(home, redis_server.url, allow_commands=False, seal_file=home.secret_key).start()
    try:
        agent.tell(start=spec(seal=spec().seal_with(b"another's")))
        agent.tell(start=spec(seal=spec().seal_with(b"the site's"), replica_id="b"))
        assert agent.reaches("stopped", reason="does not allow commands").pid is None
        agent.reaches("ready", "b")
    finally:
        agent.close()


def test_a_start_command_that_comes_late_or_after_its_stop_starts_nothing(agent):
    agent.start().tell(stop="a")
    agent.tell(start=spec())
    agent.tell(start=spec(replica_id="b"), sent_at=agent.report().at - 2 * COMMAND_LIFETIME_S)
    agent.tell(start=spec(replica_id="c"), sent_at=agent.report().at)
    agent.reaches("ready", "c")
    assert list(agent.reports()) == ["c"]


@pytest.mark.slow
def test_a_full_disk_fails_a_start_and_leaves_the_agent_running(agent, monkeypatch):
    def save(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    agent.start().tell(start=spec())
    agent.reaches("ready")
    monkeypatch.setattr(state_file, "save", save)
    agent.tell(start=spec(replica_id="b"))
    agent.reaches("stopped", "b", "cannot write to its disk: No space left")
    assert agent.next_reports()["a"].state == "ready"


def test_a_log_that_grows_is_rotated_while_it_is_written(agent, monkeypatch):
    monkeypatch.setattr(files, "MAX_LOG_BYTES", 1000)
    monkeypatch.setattr("serving.node.agent.LOG_CLEANUP_INTERVAL_S", 0.05)
    agent.start().tell(start=spec(python("import time; print('x' * 5000, flush=True); time.sleep(600)")))
    log = agent.settings.log_folder / "a.log"
    wait_for(lambda: log.with_suffix(".log.1").exists() and log.stat().st_size == 0)
    assert log.with_suffix(".log.1").stat().st_size == 1000


@pytest.mark.slow
def test_its_usage_is_reported_and_its_log_is_sent_on_request_without_its_key(agent, redis):
    code = "for n in range(99): print(n, '.' * 291 * (n == 97), 'its-key', flush=True)\n"
    code += "used = b'x' * 10**8\nwhile True: pass"
    agent.start().tell(start=spec(python(code)))
    wait_for(
        lambda: (load := agent.report().loads.get("a")) and load.cpu_percent and load.memory_bytes > 10**8
    )
    assert redis.keys(f"{redis_keys.LOG_TAIL}*") == []
    lines = wait_for(lambda: log_tails.ask(redis, "local", "a", wait=True)).splitlines()
    assert (len(lines), lines[-2][-5:], lines[-1]) == (log_tails.LINES, "[secr", "98  [secret]")
