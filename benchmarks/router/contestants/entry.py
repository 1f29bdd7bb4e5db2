"""The setup that every contestant is given, and a handle on one that is running."""

from dataclasses import dataclass

from benchmarks.processes import Server
from benchmarks.router.loopback import CHAT, accepts
from benchmarks.router.upstreams.wire import MODEL

PEER_KEY = "sk-for-this-benchmark-on-loopback"


@dataclass(frozen=True)
class Setup:
    upstream_ports: list[int]
    slots: int
    workers: int
    core: int | None = None


@dataclass(frozen=True)
class Router:
    server: Server
    port: int
    key: str = PEER_KEY

    def wait_until_it_answers(self) -> None:
        probe = {"model": MODEL, "max_tokens": 1, "messages": [{"role": "user", "content": "Hello"}]}
        self.server.wait_until(lambda: accepts(self.port, CHAT, probe, self.key))
