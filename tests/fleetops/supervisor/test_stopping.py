"""A supervisor that is stopped leaves nothing running, also while it takes over from one that was killed."""

import socket
from pathlib import Path
from signal import SIGINT, SIGSTOP, SIGTERM

import psutil
import pytest

from tests.support.site import Site
from tests.support.stand_in import paced_command
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

UP = ("up", "--no-demo", "--workers", "1", "--bind", "127.0.0.1:0")
LINUX_ONLY = pytest.mark.skipif(not psutil.LINUX, reason="It reads a process's signal mask in /proc.")


def kill(site):
    site.process.kill()
    site.process.wait()


def await_imports(site):
    """Returns as soon as the command's own code has begun, long before Django is loaded."""
    status = Path(f"/proc/{site.process.pid}/status")

    def signals(field):
        return int(status.read_text().split(f"{field}:")[1].split()[0], 16)

    wait_for(lambda: (signals("SigBlk") | signals("SigCgt")) >> (SIGTERM - 1) & 1)


def assert_stops(site, number):
    site.process.send_signal(number)
    assert (site.process.wait(90), site.processes()) == (0, []), site.output
    assert "Stopped.\n" in site.output


@pytest.fixture
def killed(site):
    """A site whose `up` was killed, and whose services and replica run on."""
    site.start("--no-demo", "--workers", "1")
    site.run("fleet", "add", "chat", "--command", paced_command())
    site.settled(1, "chat")
    kill(site)
    return site


@LINUX_ONLY
def test_up_is_stopped_as_it_loads_and_its_state_files_are_damaged(killed):
    for name in ("processes.json", "replicas.json"):
        (killed.home / "run" / name).write_text('{"cut')
    killed.launch(killed.program, *UP)
    await_imports(killed)
    assert_stops(killed, SIGTERM)
    assert killed.output.count("cannot be read") == 2


def test_up_is_stopped_as_it_waits_for_the_old_processes(killed):
    (web := killed.child("web")).send_signal(SIGSTOP)
    killed.launch(killed.program, *UP)
    killed.wait_for_output("The last `up` was killed")
    killed.interrupt()
    web.resume()
    assert_stops(killed, SIGTERM)
    assert killed.fleet("chat")["replicas"] == []


def test_up_is_stopped_as_it_starts_its_own(killed):
    killed.launch(killed.program, *UP)
    killed.wait_for_output("Starting.")
    assert_stops(killed, SIGINT)


def test_up_is_stopped_in_its_first_download_and_the_next_run_is_still_the_first(site, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(60)
        address = f"http://127.0.0.1:{hub.getsockname()[1]}"
        site.environment |= {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / "cache")}
        site.skip_migrations().launch(site.program, "up", "--bind", "127.0.0.1:0")
        with hub.accept()[0]:
            assert_stops(site, SIGTERM)
    assert "There is no site" in site.attempt("status").stderr


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.skip_migrations().run("prepare")
    yield site
    site.close()


@LINUX_ONLY
@pytest.mark.parametrize(
    ("command", "announcement", "number"),
    [
        (("web", "--workers", "1", "--bind", "127.0.0.1:0"), "is up", SIGINT),
        (("control",), "is up", SIGTERM),
        (("node",), "has joined", SIGTERM),
    ],
    ids=["web", "control", "node"],
)
def test_a_part_is_stopped_before_it_has_taken_over(prepared, redis_server, command, announcement, number):
    prepared.environment["REDIS_URL"] = redis_server.url
    prepared.launch(prepared.program, *command)
    prepared.wait_for_output(announcement)
    kill(prepared)
    assert prepared.processes()
    prepared.launch(prepared.program, *command)
    await_imports(prepared)
    assert_stops(prepared, number)
