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
