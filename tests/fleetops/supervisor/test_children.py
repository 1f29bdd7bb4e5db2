import shutil
import subprocess

import psutil
import pytest

from fleetops.home import Home
from fleetops.supervisor.children import Children
from fleetops.supervisor.programs import Program
from tests.support.waiting import wait_for


def test_a_replacement_that_cannot_start_leaves_the_old_process(home):
    (children := Children(home)).start(Program("web", ("sleep", "600")))
    try:
        before = (home.run / "processes.json").read_text()
        assert not children.replace(Program("web", ("false",)), lambda pid: False, bool)
        assert (children.running(), (home.run / "processes.json").read_text()) == (["web"], before)
    finally:
        children.stop(["web"], 1, bool)


@pytest.mark.parametrize("state", ["damaged", "missing"])
def test_children_are_found_without_the_process_file_and_another_tiers_are_left_alone(home, state):
    first, other = Children(home, "web"), Children(home)
    for each in (first, other):
        each.start(Program("web", ("sleep", "600")))
    try:
        file = home.run / "web.json"
        file.write_text("{") if state == "damaged" else file.unlink()
        second = Children(home, "web")
        assert second.running() == ["web"]
        second.stop(["web"], 1, bool)
        assert (first.running(), other.running()) == ([], ["web"])
    finally:
        for each in (first, other):
            each.stop(["web"], 1, bool)


@pytest.mark.parametrize(
    ("tier", "command"),
    [("", "exec sleep 600"), ("web", "exec sleep 600"), ("", "exec sleep 600 </dev/null")],
)
def test_a_copy_of_the_home_leaves_the_originals_children_alone(home, tmp_path, tier, command):
    (original := Children(home, tier)).start(Program("web", ("sh", "-c", command)))
    try:
        wait_for(lambda: any(each.name() == "sleep" for each in psutil.Process().children()))
        copy = Children(Home(shutil.copytree(home.path, tmp_path / "copy")), tier)
        assert copy.running() == []
        copy.stop(["web"], 1, bool)
        assert original.running() == Children(home, tier).running() == ["web"]
    finally:
        original.stop(["web"], 1, bool)


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux reports how a file was opened.")
def test_a_process_that_reads_a_childs_files_is_left_alone(home):
    Children(home)
    (file := home.run / "processes.stdin/web").touch()
    with file.open() as stdin, (home.logs / "web.log").open("a") as log:
        reader = subprocess.Popen(["sleep", "600"], stdin=stdin, stderr=log, start_new_session=True)
    try:
        Children(home).stop(["web"], 1, bool)
        assert reader.poll() is None
    finally:
        reader.kill()
        reader.wait()
