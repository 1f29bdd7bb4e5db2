"""A fleetops site from this checkout, set up by its own commands."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benchmarks.processes import FROM_THIS_CHECKOUT, PYTHON, Server, environment
from benchmarks.router.contestants.entry import Router, Setup
from benchmarks.router.loopback import HOST, url_of
from benchmarks.router.upstreams.wire import MODEL

# Checked on every request, and too high to refuse one.
KEY_LIMITS = (
    *("--max-concurrent", "1000000000"),
    *("--requests-per-minute", "1000000000"),
    *("--tokens-per-minute", "1000000000000"),
)


@dataclass(frozen=True)
class Commands:
    home: str

    @property
    def variables(self) -> dict[str, str]:
        return FROM_THIS_CHECKOUT | {"FLEETOPS_HOME": self.home}

    def run(self, *arguments: str) -> str:
        command = [*PYTHON, "fleetops", *arguments]
        done = subprocess.run(command, env=environment(self.variables), capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"This failed: fleetops {' '.join(arguments)}\n{done.stderr}")
        return done.stdout.strip()

    def has_exactly_ready(self, count: int) -> bool:
        (fleet,) = json.loads(self.run("status", "--json"))["fleets"]
        return [replica["state"] for replica in fleet["replicas"]] == ["ready"] * count


@contextmanager
def site(setup: Setup, *fleet_flags: str) -> Iterator[tuple[Router, Commands]]:
    up = [*PYTHON, "fleetops", "up", "--no-demo", "--bind", f"{HOST}:0", "--workers", str(setup.workers)]
    urls = [word for port in setup.upstream_ports for word in ("--url", f"{url_of(port)}/v1")]
    with tempfile.TemporaryDirectory(prefix="router-benchmark-") as home:
        commands = Commands(home)
        with Server(up, commands.variables, setup.core) as server:
            server.wait_until(lambda: "fleetops is up" in server.output)
            port = int(re.findall(r"API +http://\S+:(\d+)", server.output)[0])
            commands.run("fleet", "add", MODEL, *urls, "--slots", str(setup.slots), *fleet_flags)
            key = commands.run("key", "create", "admin", "--scope", "infer", *KEY_LIMITS)
            server.wait_until(lambda: commands.has_exactly_ready(len(setup.upstream_ports)))
            router = Router(server, port, key)
            router.wait_until_it_answers()
            yield router, commands


@contextmanager
def running(setup: Setup, flags: tuple[str, ...] = ()) -> Iterator[Router]:
    with site(setup, *flags) as (router, _):
        yield router
