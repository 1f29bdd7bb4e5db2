"""No replica outlives its entry in the node agent's state file."""

import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from fleetops.home import Home
from serving.node import state_file
from serving.protocol.messages import StartCommand
from serving.system.processes import KnownProcess
from serving.weights import ModelSource
from tests.support.stand_in import paced_command
from tests.support.waiting import wait_for


def launch(agent, **more):
    agent.tell(
        start=StartCommand(replica_id="a", fleet_name="chat", model=ModelSource("/models/paced"), **more)
    )
    return KnownProcess.of(agent.reaches("ready").pid)


@pytest.mark.parametrize("content", [b'[{"order": {"replica', b'[{"of": "another version"}]', None])
def test_a_replica_that_the_file_does_not_show_is_stopped_and_reported(agent, caplog, content):
    process = launch(agent.start())
    agent.stop()
    file, log = agent.settings.state_file, agent.settings.log_folder / "b.log"
    file.write_bytes(content) if content else file.unlink()
    with (
        log.open("ab") as output,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stderr=output, start_new_session=True) as other,
    ):
        assert agent.start().reaches("stopped").reason == state_file.NOT_IN_STATE_FILE
        assert (process.is_running(), other.poll(), list(agent.reports())) == (False, None, ["a"])
    assert ("cannot be read" in caplog.text) == bool(content)


def launch_without_its_environment(agent):
    command = ["env", "-i", *shlex.split(paced_command())]
    agent.tell(start=StartCommand(replica_id="a", fleet_name="chat", command=command, key="secret"))
    return KnownProcess.of(agent.reaches("ready").pid)


def test_a_command_that_has_lost_its_environment_is_found_too(agent):
    process = launch_without_its_environment(agent.start())
    agent.stop()
    agent.settings.state_file.unlink()
    assert agent.start().reaches("stopped").pid == process.pid
    assert not process.is_running()


@pytest.mark.parametrize(
    ("start", "shares_logs"), [(launch, False), (launch, True), (launch_without_its_environment, False)]
)
def test_a_copy_of_the_home_leaves_the_originals_replicas_alone(agent, home, tmp_path, start, shares_logs):
    process, copy = start(agent.start()), Home(tmp_path / "copy")
    copy.create()
    file = Path(shutil.copy(agent.settings.state_file, copy.run))
    logs = home.replica_logs if shares_logs else copy.replica_logs
    assert state_file.load(file, logs) == []
    state_file.stop_all(file, logs, grace_s=0)
    assert process.is_running()
    assert [each.process for each in state_file.load(agent.settings.state_file, home.replica_logs)] == [
        process
    ]


def test_a_stopped_replicas_key_leaves_the_file(agent, monkeypatch):
    monkeypatch.setattr("serving.node.agent.REMEMBER_STOPPED_S", 0)
    launch(agent.start(), key="secret")
    assert "secret" in agent.settings.state_file.read_text()
    agent.tell(stop="a")
    wait_for(lambda: state_file.read(agent.settings.state_file) == [])
