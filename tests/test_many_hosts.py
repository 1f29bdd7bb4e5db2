"""A site and its nodes, joined through a Redis that requires TLS and a password."""

import json
import subprocess
from collections import Counter
from contextlib import ExitStack

import pytest

from benchmarks.fleet.network import Network, why_unavailable
from benchmarks.router.loopback import free_port
from tests.support.http import CLIENT
from tests.support.load import under_load
from tests.support.site import Site
from tests.support.stand_in import paced_command
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def started():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_redis(started, tmp_path):
    def start(address):
        key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
        made = f"req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:{address}"
        subprocess.run(["openssl", *made.split(), "-keyout", key, "-out", certificate], check=True)
        flags = f"--bind {address} --port 0 --tls-port {port} --tls-auth-clients no --requirepass p@ss"
        files = ("--tls-cert-file", certificate, "--tls-key-file", key, "--logfile", log := tmp_path / "log")
        log.touch()
        server = started.enter_context(
            subprocess.Popen(["redis-server", *flags.split(), *files], cwd=tmp_path)
        )
        started.callback(server.kill)
        wait_for(lambda: "Ready to accept" in log.read_text() or server.poll())
        if server.poll():
            pytest.skip("this Redis was built without TLS")
        return f"rediss://:p%40ss@{address}:{port}/0?ssl_ca_certs={certificate}"

    return start


@pytest.fixture
def host(started, tmp_path):
    def make(name, redis_url):
        (tmp_path / name).mkdir()
        site = Site(tmp_path / name)
        site.environment["REDIS_URL"] = redis_url
        started.callback(site.close)
        return site

    return make


def spread(site):
    return Counter(f"{each['node']} {each['state']}" for each in site.fleet("chat")["replicas"])


def add_paced(site, count):
    site.run("fleet", "add", "chat", "--command", paced_command(token_s=0.02), "--fixed", str(count))
    return site.settled(count, "chat")


def test_a_node_joins_survives_a_restart_and_hands_its_replicas_over_as_it_leaves(start_redis, host):
    url = start_redis("127.0.0.1")
    site, node = host("site", url).start("--no-demo"), host("far", url)
    assert "cannot be used" in node.attempt("node", REDIS_URL=url.replace("p%40ss", "wrong")).stderr
    node.join("--name", "far", "--allow-commands")
    assert "far already" in host("twin", url).attempt("node", "--name", "far").stderr
    assert [each["name"] for each in json.loads(site.run("node", "list", "--json"))["nodes"]] == [
        "far",
        "local",
    ]
    replicas = add_paced(site, 2)
    assert spread(site) == {"far ready": 1, "local ready": 1}
    assert {CLIENT.get(f"{each['url']}/models").status_code for each in replicas} == {401}

    with under_load(site, "chat", max_tokens=10):
        node.process.kill()
        node.process.wait()
        node.join("--name", "far", "--allow-commands")
        assert {each["pid"] for each in site.settled(2, "chat")} == {each["pid"] for each in replicas}
        node.interrupt()
        assert node.process.wait(60) == 0
    assert (spread(site), node.processes()) == ({"local ready": 2}, [])


def test_a_node_that_is_cut_off_is_replaced_and_when_it_returns_leaves_no_orphan(started, start_redis, host):
    if reason := why_unavailable():
        pytest.skip(reason)
    network = started.enter_context(Network())
    url = start_redis(network.address)
    machines = {name: network.add_host() for name in ("near", "far")}
    site = host("site", url).start("--no-demo")
    site.run("node", "drain", "local")
    nodes = [
        host(name, url).join("--name", name, "--allow-commands", prefix=machine.prefix)
        for name, machine in machines.items()
    ]
    add_paced(site, 2)
    assert spread(site) == {"near ready": 1, "far ready": 1}

    with under_load(site, "chat", max_tokens=10) as answers:
        machines["far"].cut_off()
        wait_for(lambda: spread(site) == {"near ready": 2, "far ejected": 1}, 60)
        machines["far"].heal()
        remaining = site.settled(2, "chat")
    running = [each.pid for node in nodes for each in node.processes() if "--behaviour" in each.cmdline()]
    assert (len(set(answers)), set(running)) == (1, {each["pid"] for each in remaining})
