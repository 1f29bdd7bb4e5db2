"""vllm-router. It checks no key itself: its --api-key is what it sends to the replicas."""

from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.processes import Server
from benchmarks.router.contestants.entry import Router, Setup
from benchmarks.router.loopback import HOST, free_port, url_of
from benchmarks.router.programs import path_of

# Make cache_aware take the shortest queue. By default it waits until two replicas are 64 requests apart.
SHORTEST_QUEUE = ("--balance-abs-threshold", "0", "--balance-rel-threshold", "1.0")


def thresholds(cached_share: float, requests_apart: int) -> tuple[str, ...]:
    """cache_aware follows a prefix of this share of a prompt, unless two replicas are further apart."""
    return (
        *("--cache-threshold", str(cached_share)),
        *("--balance-abs-threshold", str(requests_apart)),
    )


@contextmanager
def running(setup: Setup, policy: str, flags: tuple[str, ...] = ()) -> Iterator[Router]:
    port = free_port()
    command = [
        path_of("vllm-router"),
        *("--host", HOST, "--port", str(port)),
        *("--prometheus-host", HOST, "--prometheus-port", str(free_port())),
        *("--worker-urls", *map(url_of, setup.upstream_ports)),
        *("--worker-startup-check-interval", "1"),
        *("--log-level", "error", "--policy", policy, *flags),
    ]
    with Server(command, {}, setup.core) as server:
        router = Router(server, port)
        router.wait_until_it_answers()
        yield router
