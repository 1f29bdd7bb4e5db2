import signal
import subprocess
import sys

import pytest

from serving.system.processes import KnownProcess, terminate
from tests.support.waiting import wait_for

STUBBORN = "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); input()"


@pytest.fixture
def stubborn():
    with subprocess.Popen(
        [sys.executable, "-c", STUBBORN], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        process.stdout.readline()
        yield process
        process.kill()


def test_a_process_that_only_shares_the_id_is_never_signalled(stubborn):
    earlier = KnownProcess(stubborn.pid, birth="another time")
    earlier.send(signal.SIGKILL)
    terminate([earlier], grace_s=0)
    stubborn.communicate(b"\n")
    assert stubborn.returncode == 0


@pytest.mark.parametrize("pid", [-1, 0, 1])
def test_ids_that_name_groups_or_init_never_count_as_ours(pid):
    assert not KnownProcess(pid, KnownProcess.of(1).birth).is_running()


def test_a_process_that_ignores_sigterm_is_killed_after_the_grace(stubborn):
    terminate([KnownProcess.of(stubborn.pid)], grace_s=0.1)
    assert stubborn.wait() == -signal.SIGKILL


def test_a_zombie_is_not_running(stubborn):
    known = KnownProcess.of(stubborn.pid)
    assert known.is_running()
    stubborn.kill()
    assert wait_for(lambda: not known.is_running())
