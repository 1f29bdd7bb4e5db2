import pytest

from fleetops.supervisor.children import Children
from fleetops.supervisor.programs import Program


def test_a_replacement_that_cannot_start_leaves_the_old_process(home):
    (children := Children(home)).start(Program("web", ("sleep", "600")))
    try:
        before = (home.run / "processes.json").read_text()
        assert not children.replace(Program("web", ("false",)), lambda pid: False, bool)
        assert (children.running(), (home.run / "processes.json").read_text()) == (["web"], before)
    finally:
        children.stop(["web"], 1, bool)


@pytest.mark.parametrize("record", ["damaged", "missing"])
def test_children_are_found_without_their_record_and_another_tiers_are_left_alone(home, record):
    first, other = Children(home, "web"), Children(home)
    for each in (first, other):
        each.start(Program("web", ("sleep", "600")))
    try:
        file = home.run / "web.json"
        file.write_text("{") if record == "damaged" else file.unlink()
        second = Children(home, "web")
        assert second.running() == ["web"]
        second.stop(["web"], 1, bool)
        assert (first.running(), other.running()) == ([], ["web"])
    finally:
        for each in (first, other):
            each.stop(["web"], 1, bool)
