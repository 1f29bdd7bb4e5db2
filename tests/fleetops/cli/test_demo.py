import re
import signal

import psutil
import pytest

from fleetops.cli.demo.tour import PEAK, busiest
from tests.support.waiting import wait_for


@pytest.fixture
def demo(site, tmp_path):
    """Its user has a real site, whose Redis and database the demo must leave alone."""
    (tmp_path / "tmp").mkdir()
    site.environment |= {
        "TMPDIR": str(tmp_path / "tmp"),
        "REDIS_URL": f"unix://{tmp_path}/real.sock",
        "DATABASE_URL": f"sqlite:///{tmp_path}/real.sqlite3",
    }
    site.launch(site.program, "demo", "--day", "60s", "--exit")
    return site


def leftovers(demo):
    return [*(demo.folder / "tmp").glob("fleetops-demo-*"), *demo.folder.glob("real.*"), *demo.home.glob("*")]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_demo_goes_through_the_loop_to_an_outcome_and_leaves_nothing(demo):
    assert demo.process.wait(560) == 0, demo.output
    assert "traffic is synthetic" in demo.output
    assert "Demand on synthetic-day ran from" in demo.output
    assert re.search(r"\$ fleetops decide synthetic-day .*--expect-replicas=.*--cite=", demo.output)
    assert re.search(r"Predicted +[\d.]+ replica.*\n +Replayed +[\d.]+ .*\n +Actual +[\d.]+ ", demo.output)
    assert leftovers(demo) == []


def test_the_demo_shows_no_cycle_that_ended_before_its_traffic_began():
    idle, quiet, busy = ({"body": {"figures": [{"name": PEAK, "value": peak}]}} for peak in (0, 0.3, 3.2))
    assert busiest([idle, {"body": {"figures": []}}]) is None
    assert busiest([quiet, busy, idle]) is busy


@pytest.mark.slow
def test_a_demo_that_is_stopped_takes_its_site_with_it(demo):
    demo.wait_for_output("$ fleetops replay", timeout_s=200)
    started = psutil.Process(demo.process.pid).children(recursive=True)
    demo.process.send_signal(signal.SIGTERM)
    assert demo.process.wait(120) == 130
    wait_for(lambda: not any(each.is_running() and each.status() != "zombie" for each in started), 30)
    assert leftovers(demo) == []
