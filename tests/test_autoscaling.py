"""A whole site, with two web workers, whose fleets change under load."""

import shlex

import pytest

from tests.support.http import CLIENT, HELLO, send_only
from tests.support.llama_server import PROGRAM, make_gguf
from tests.support.load import under_load
from tests.support.stand_in import paced_command
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

PACED = paced_command(token_s=0.02)


@pytest.fixture
def site(running_site):
    yield running_site
    running_site.run("fleet", "remove", "chat")


def add(site, *flags):
    site.run("fleet", "add", "chat", "--slots", "2", *flags)


def test_a_sleeping_fleet_wakes_grows_to_its_ceiling_says_so_and_drains_with_no_failure(site):
    add(site, "--command", PACED, "--floor", "0", "--ceiling", "3", "--queue-target", "50ms")
    assert site.fleet("chat")["replicas"] == []
    with under_load(site, "chat", clients=12, max_tokens=10):
        site.settled(3, "chat")
        assert "at its ceiling of 3" in wait_for(lambda: site.fleet("chat")["alerts"])["ceiling"]
        site.run("decide", "chat", "--fixed", "1", "--why", "Fewer.")
        site.settled(1, "chat")
    fall, *rises, wake = (each for each in site.fleet("chat")["scalings"])
    assert wake["reason"] == "A request came while the fleet had no replica."
    assert all("Traffic fills" in rise["reason"] and rise["readings"]["in_flight"] for rise in rises)
    assert (fall["before"], fall["after"], "fixes it at 1" in fall["reason"]) == (3, 1, True)


def test_nothing_is_started_for_fifty_clients_that_disconnect(site):
    add(site, "--command", PACED, "--floor", "1", "--ceiling", "5", "--queue-target", "60s")
    site.settled(1, "chat")
    body = {"model": "chat", "messages": HELLO, "max_tokens": 10_000}
    clients = [send_only(f"{site.url}/v1/chat/completions", body, site.key) for _ in range(52)]
    for client in clients:
        client.close()
    with under_load(site, "chat", clients=1, max_tokens=10) as answers:
        wait_for(lambda: len(answers) > 25)
    assert [each["after"] for each in site.fleet("chat")["scalings"]] == [1]


def test_a_temporary_size_ends_by_itself(site):
    add(site, "--command", PACED)
    site.run("decide", "chat", "--fixed", "2", "--from", "4s", "--until", "2s", "--why", "A launch.")
    wait_for(lambda: [each["after"] for each in site.fleet("chat")["scalings"]] == [1, 2, 1])
    site.settled(1, "chat")


def test_no_request_fails_through_a_rollout_that_cannot_start_nor_through_one_that_can(site):
    add(site, "--command", PACED, "--fixed", "2")
    old = [replica["id"] for replica in site.settled(2, "chat")]
    with under_load(site, "chat", max_tokens=10) as answers:
        site.run("fleet", "set", "chat", "--command", "no-such-engine {port}")
        assert "Cannot run no-such-engine" in str(wait_for(lambda: site.fleet("chat")["alerts"]))
        assert {replica["id"] for replica in site.settled(2, "chat")} == set(old)
        site.run("fleet", "set", "chat", "--command", paced_command(token_s=0.02, separator="-"))
        site.settled(2, "chat", without=old)
    assert (answers[0][:4], answers[-1][:4]) == ("0 1 ", "0-1-")


@pytest.mark.skipif(not PROGRAM, reason="llama-server is not installed")
def test_a_real_llama_server_is_launched_and_measured(site, tmp_path):
    model = shlex.quote(str(make_gguf(tmp_path / "a tiny.gguf")))
    command = f"llama-server -m {model} --host 127.0.0.1 --port {{port}} -np 2 --metrics"
    add(site, "--command", command, "--fixed", "2")
    for replica in site.settled(2, "chat"):
        assert replica["cold_start_s"] > 0
        assert replica["phases"]["weights"] is None
    answer = site.client().chat.completions.create(model="chat", messages=HELLO, max_tokens=5)
    assert (answer.usage.completion_tokens, answer.model) == (5, "chat")
    wait_for(lambda: {each["metrics_from"] for each in site.fleet("chat")["replicas"]} == {"llama.cpp"})
    key = site.run("key", "create", "admin", "--scope", "metrics").strip()

    def get(path):
        return CLIENT.get(site.url + path, headers={"Authorization": f"Bearer {key}"})

    pages = [get(each["labels"]["__metrics_path__"]).text for each in get("/metrics/replicas").json()]
    assert ["\nllamacpp:requests_deferred 0\n" in page for page in pages] == [True, True]
