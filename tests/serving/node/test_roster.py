"""No replica outlives its entry in the keeper's state file."""

import subprocess

import pytest

from serving.node import keeper as keeping
from serving.node import roster
from serving.orders import StartOrder
from serving.processes import KnownProcess
from serving.weights import ModelSource
from tests.support.waiting import wait_for


def launch(keeper, **more):
    keeper.tell(
        start=StartOrder(replica_id="a", fleet_name="chat", model=ModelSource("/models/paced"), **more)
    )
    return KnownProcess.of(keeper.reaches("ready").pid)


@pytest.mark.parametrize("content", [b'[{"order": {"replica', b'[{"of": "another version"}]', None])
def test_a_replica_that_the_file_does_not_show_is_stopped_and_reported(keeper, caplog, content):
    process = launch(keeper.start())
    keeper.stop()
    file, log = keeper.settings.roster, keeper.settings.log_folder / "b.log"
    file.write_bytes(content) if content else file.unlink()
    with (
        log.open("ab") as output,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, stderr=output) as stranger,
    ):
        assert keeper.start().reaches("stopped").reason == roster.UNRECORDED
        assert (process.is_running(), stranger.poll(), list(keeper.reports())) == (False, None, ["a"])
    assert ("cannot be read" in caplog.text) == bool(content)


def test_a_stopped_replicas_key_leaves_the_file(keeper, monkeypatch):
    monkeypatch.setattr(keeping, "REMEMBER_STOPPED_S", 0)
    launch(keeper.start(), key="secret")
    assert "secret" in keeper.settings.roster.read_text()
    keeper.tell(stop="a")
    wait_for(lambda: roster.read(keeper.settings.roster) == [])
