"""HAProxy, with health checks and a check of the key."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import Server
from benchmarks.router.contestants.entry import PEER_KEY, Router, Setup
from benchmarks.router.loopback import HOST, free_port
from benchmarks.router.programs import path_of

CONFIGURATION = """\
global
    maxconn 4096
defaults
    mode http
    # Otherwise the kernel may hold a token back to fill a packet.
    option http-no-delay
    option redispatch
    timeout connect 5s
    timeout client 120s
    timeout server 120s
listen replicas
    bind {host}:{port}
    http-request deny deny_status 401 unless {{ req.hdr(authorization) -m str "Bearer {key}" }}
    balance {balance}
{queueing}
    http-reuse always
    option httpchk GET /health
    default-server check maxconn {maxconn}
"""
PATIENT = "    timeout queue 120s"
# For overload: it refuses a request while its caller can still retry, and drops one whose caller has left.
SHORT_QUEUE = "    timeout queue 5s\n    option abortonclose"
# A conversation's later requests go where its first one went.
PINNED = f"{PATIENT}\n    stick-table type string len 64 size 1m\n    stick on req.hdr(x-session-id)"


@contextmanager
def running(setup: Setup, balance: str, with_maxconn: bool, queueing: str = PATIENT) -> Iterator[Router]:
    port = free_port()
    maxconn = setup.slots if with_maxconn else 0
    text = CONFIGURATION.format(
        host=HOST, port=port, key=PEER_KEY, balance=balance, maxconn=maxconn, queueing=queueing
    )
    text += "".join(f"    server at{upstream} {HOST}:{upstream}\n" for upstream in setup.upstream_ports)
    with tempfile.TemporaryDirectory(prefix="router-benchmark-") as folder:
        configuration = Path(folder, "haproxy.cfg")
        configuration.write_text(text)
        with Server([path_of("haproxy"), "-db", "-f", str(configuration)], {}, setup.core) as server:
            router = Router(server, port)
            router.wait_until_it_answers()
            yield router
