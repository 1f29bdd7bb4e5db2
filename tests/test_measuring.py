"""`profile` and `replay` on a whole site."""

import json
import signal
import subprocess

import pytest

from tests.support.site import Site
from tests.support.stand_in import StandIn
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.any_database]

LOG = "time,prompt_tokens,output_tokens\n" + "".join(f"2025-03-01T10:00:0{at}Z,20,5\n" for at in range(6))


@pytest.fixture(scope="module")
def replica():
    replica = StandIn(token_s=0.01)
    yield replica
    replica.kill()


@pytest.fixture(scope="module")
def site(tmp_path_factory, replica):
    site = Site(tmp_path_factory.mktemp("site"))
    try:
        site.start("--no-demo", "--workers", "1")
        site.run("fleet", "add", "chat", "--url", replica.url, "--slots", "2")
        site.settled(1, "chat")
        (site.folder / "log.csv").write_text(LOG)
        yield site
    finally:
        site.close()


def live_keys(site):
    return [key["id"] for key in json.loads(site.run("key", "list", "--json"))["keys"]]


def test_a_replay_goes_through_the_router(site):
    seen = json.loads(site.run("replay", "chat", "log.csv", "--speed", "20", "--json"))
    assert (seen["sent"], seen["answered"]) == (6, 6)
    assert seen["queue_s"]["most"] <= seen["latency_s"]["most"]


def test_a_replay_from_elsewhere_needs_only_a_key_and_takes_the_published_target(site, tmp_path):
    words = ("replay", "chat", "log.csv", "--speed", "20", "--site", site.url)
    done = site.attempt(*words, FLEETOPS_HOME=str(tmp_path), FLEETOPS_API_KEY=site.key)
    assert "6 answered, 0 refused, 0 failed" in done.stdout
    assert "does not show" not in done.stderr


def test_a_fleets_replica_is_profiled(site):
    printed = site.run("profile", "chat", "--output-tokens", "4", "--max-concurrency", "2", "--for", "20s")
    assert "Advice on chat now uses this profile." in printed


def test_ctrl_c_reports_and_no_replay_leaves_a_key(site, replica):
    replica.tell(hang_at=3)
    command = [site.program, "replay", "chat", "log.csv", "--speed", "20", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=site.environment, cwd=site.folder) as process:
        try:
            wait_for(lambda: replica.seen["running"] == 2, 120)
            assert len(live_keys(site)) == 2
            process.send_signal(signal.SIGINT)
            seen = json.loads(process.communicate(timeout=60)[0])
        finally:
            process.kill()
            replica.tell(hang_at=None)
    assert (process.returncode, seen["stopped"], seen["answered"]) == (130, True, 0)
    assert seen["unfinished"] >= 2
    assert [site.key.startswith(each) for each in live_keys(site)] == [True]
