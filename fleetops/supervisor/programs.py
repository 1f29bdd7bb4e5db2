"""The programs that make up a site on one host."""

import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

from fleetops.celery import CONTROL_QUEUE
from fleetops.errors import Refusal
from fleetops.fleets.models import LOCAL_NODE
from fleetops.fleets.reconcile import DRAIN_DEADLINE
from fleetops.home import Home
from serving.node.tasks import KEEPER_SOCKET_VARIABLE, queue_of

# -P keeps the working directory off the import path.
PYTHON = (sys.executable, "-P", "-m")
CELERY = (*PYTHON, "celery", "--quiet", "--app", "fleetops.celery")


@dataclass(frozen=True)
class Program:
    name: str
    command: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    shared_fds: tuple[int, ...] = ()


def roster_file(home: Home) -> Path:
    return home.run / "replicas.json"


def private_redis(home: Home) -> Program:
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if server is None:
        raise Refusal(
            "Redis is not installed: there is no redis-server or valkey-server on PATH. "
            "Install it (apt-get install redis-server, or brew install redis), or set REDIS_URL."
        )
    socket_only = ("--port", "0", "--unixsocket", str(home.redis_socket), "--unixsocketperm", "600")
    return Program("redis", (server, *socket_only, "--save", "", "--dir", str(home.sockets)))


def web(listener_fd: int, workers: int) -> Program:
    options = (
        *("--bind", f"fd://{listener_fd}", "--workers", str(workers)),
        *("--worker-class", "fleetops.supervisor.web_worker.WebWorker"),
        *("--graceful-timeout", str(DRAIN_DEADLINE.seconds), "--keep-alive", "75"),
        # Otherwise it would run a gunicorn.conf.py, and share a control socket with the user's other sites.
        *("--config", "python:fleetops.supervisor", "--no-control-socket", "--preload"),
    )
    return Program(
        "web", (*PYTHON, "gunicorn", *options, "fleetops.asgi:application"), shared_fds=(listener_fd,)
    )


def control(home: Home, redis_url: str) -> list[Program]:
    keeper_socket = str(home.sockets / "keeper.sock")
    files = (keeper_socket, str(roster_file(home)), str(home.replica_logs))
    # Every task is short, so one process runs them all, and two reconcile steps never overlap.
    worker = ("worker", "--pool", "solo", "--queues", f"{CONTROL_QUEUE},{queue_of(LOCAL_NODE)}")
    alone = ("--without-gossip", "--without-mingle", "--without-heartbeat")
    return [
        Program("keeper", (*PYTHON, "serving.node", LOCAL_NODE, *files), {"REDIS_URL": redis_url}),
        Program("worker", (*CELERY, *worker, *alone), {KEEPER_SOCKET_VARIABLE: keeper_socket}),
        Program("beat", (*CELERY, "beat")),
    ]
