"""Starts paced replicas, and makes them slow or hung."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from http.client import HTTPConnection

from benchmarks.processes import FROM_THIS_CHECKOUT, PYTHON, Server
from benchmarks.router.clients.calls import Request
from benchmarks.router.loopback import HOST, accepts, free_port
from benchmarks.router.upstreams.pacing import Pace

REPLICAS = 4
SLOTS = 8


class Replica:
    def __init__(self, pace: Pace) -> None:
        self.port = free_port()
        self._command = [
            *PYTHON,
            "benchmarks.router.upstreams.paced",
            str(self.port),
            json.dumps(asdict(pace)),
        ]
        self.server = Server(self._command, FROM_THIS_CHECKOUT)

    def restart(self) -> None:
        self.stop()
        self.server = Server(self._command, FROM_THIS_CHECKOUT)

    def stop(self) -> None:
        self.server.stop()

    def set_condition(self, slowdown: float = 1, hung: bool = False) -> None:
        """Waits for the replica, if it is still starting."""
        self.server.wait_until(lambda: accepts(self.port, "/condition", {"slowdown": slowdown, "hung": hung}))

    def prompt_and_cached_tokens(self) -> tuple[int, int]:
        """Totals since it started, if it has a prefix cache."""
        with closing(HTTPConnection(HOST, self.port, timeout=30)) as connection:
            connection.request("GET", "/cache")
            prompt_tokens, cached_tokens = json.load(connection.getresponse())
        return prompt_tokens, cached_tokens


def pace_for(requests: Sequence[Request], load: float, tokens_per_chunk: int) -> Pace:
    """Returns the speed at which these requests keep the share `load` of all the slots busy."""
    real = Pace(SLOTS, tokens_per_chunk)
    work_s = sum(real.work_s(request.prompt_tokens, request.output_tokens) for request in requests)
    return real.scaled(load * REPLICAS * SLOTS * requests[-1].arrival_s / work_s)


@contextmanager
def paced_replicas(pace: Pace) -> Iterator[list[Replica]]:
    with ExitStack() as stack:
        replicas = []
        for _ in range(REPLICAS):
            replicas.append(replica := Replica(pace))
            stack.callback(replica.stop)
        for replica in replicas:
            replica.set_condition()
        yield replicas
