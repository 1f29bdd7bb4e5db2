"""When `up` cannot start, it prints one line with the cause and the remedy."""

import http.server
import socket
import threading

import pytest

pytestmark = pytest.mark.slow

FREE_PORT = ("--bind", "127.0.0.1:0")


def refusal(site, *arguments, **environment):
    done = site.attempt(*arguments, **environment)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert site.processes() == []
    return line


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def empty_hub():
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), NotFound) as hub:
        threading.Thread(target=hub.serve_forever).start()
        yield f"http://127.0.0.1:{hub.server_port}"
        hub.shutdown()


def test_a_port_in_use(site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal(site, "up", "--bind", f"127.0.0.1:{port}")
    assert f"Port {port} is in use" in line
    assert "--bind" in line


def test_no_redis_installed(site, tmp_path):
    assert "apt-get install redis-server" in refusal(site, "up", *FREE_PORT, PATH=str(tmp_path))


def test_no_redis_at_its_url(site, closed_port):
    line = refusal(site, "up", *FREE_PORT, REDIS_URL=f"redis://:hunter2@127.0.0.1:{closed_port}")
    assert "correct REDIS_URL" in line
    assert "hunter2" not in line


def test_a_password_that_breaks_its_url_is_not_repeated(site):
    line = refusal(site, "up", *FREE_PORT, REDIS_URL="redis://:hunter2/more@127.0.0.1")
    assert ("percent-encode" in line, "hunter2" in line) == (True, False)


def test_an_unknown_model(site, empty_hub):
    line = refusal(
        site.skip_migrations(), "up", *FREE_PORT, "--model", "nobody/nothing", HF_ENDPOINT=empty_hub
    )
    assert "Unknown model 'nobody/nothing'" in line
    assert "Check the spelling" in line


def test_no_network_and_the_next_run_is_still_the_first(site, closed_port, tmp_path):
    offline = {"HF_ENDPOINT": f"http://127.0.0.1:{closed_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
    assert "Check the network" in refusal(site.skip_migrations(), "up", *FREE_PORT, **offline)
    assert "Password" in site.start("--no-demo").output


@pytest.mark.parametrize("variable", ["FLEETOPS_PUBLIC_URL", "DATABASE_URL", "REDIS_URL"])
def test_a_malformed_setting(site, variable):
    assert variable in refusal(site, "up", "--no-demo", *FREE_PORT, **{variable: "example"})


def test_a_command_before_the_first_up(site):
    assert refusal(site, "status").endswith("fleetops up")
