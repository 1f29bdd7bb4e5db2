"""A site with no fleet, and traffic for its paced replicas."""

import json
import random
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from benchmarks.fleet.paced import PACE
from benchmarks.processes import PYTHON, Server
from benchmarks.router.clients.calls import Request
from benchmarks.router.contestants.entry import Router
from benchmarks.router.contestants.site import Commands
from benchmarks.router.loopback import HOST

PROMPT_TOKENS, OUTPUT_TOKENS = 16, (10, 60)
SERVICE_S = PACE.work_s(PROMPT_TOKENS, sum(OUTPUT_TOKENS) // 2)


@dataclass(frozen=True)
class Site(Commands):
    router: Router

    def fleet(self) -> dict[str, Any]:
        (fleet,) = json.loads(self.run("status", "--json"))["fleets"]
        return dict(fleet)

    def await_ready(self, count: int) -> None:
        self.router.server.wait_until(lambda: self.has_exactly_ready(count))


@contextmanager
def empty_site(variables: Mapping[str, str] | None = None) -> Iterator[Site]:
    up = [*PYTHON, "fleetops", "up", "--no-demo", "--bind", f"{HOST}:0"]
    with tempfile.TemporaryDirectory(prefix="fleet-benchmark-") as home:
        commands = Commands(home)
        with Server(up, commands.variables | dict(variables or {})) as server:
            server.wait_until(lambda: "fleetops is up" in server.output)
            port = int(re.findall(r"API +http://\S+:(\d+)", server.output)[0])
            yield Site(home, Router(server, port, commands.run("key", "create", "admin", "--scope", "infer")))


def traffic(stages: Sequence[tuple[float, float]]) -> list[Request]:
    """Poisson arrivals. A stage is a duration in seconds, and a load in fully busy replicas."""
    rng, requests, end = random.Random(0), list[Request](), 0.0
    for seconds, replicas in stages:
        now, end = end, end + seconds
        while (now := now + rng.expovariate(replicas * PACE.slots / SERVICE_S)) < end:
            requests.append(Request(len(requests), now, PROMPT_TOKENS, rng.randint(*OUTPUT_TOKENS)))
    return requests
