"""One step of the controller, with 20 replicas and with 200.

The database and Redis are real. The nodes are only their reports, in which every replica is ready.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import django
from django.conf import settings
from redis import Redis

from benchmarks.processes import Server
from benchmarks.report import Row, Table, at_most
from serving.protocol import redis_keys
from serving.protocol.messages import ColdStart, NodeReport, ReplicaReport, ReplicaState, StartKind
from serving.protocol.redis_clients import connect, shared_time

SIZES = (20, 200)
ROUNDS, STEPS = 3, 50
REPLICAS_A_NODE = 10
# The replicas in a fleet.
SHAPES = {"one fleet": max(SIZES), "fleets of two": 2}


def measure() -> Table:
    rows: list[Row] = []
    targets = []
    # Django is set up once in a process.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for shape, each in SHAPES.items():
            rounds = [[pool.submit(_step_ms, n, min(n, each)).result() for n in SIZES] for _ in range(ROUNDS)]
            rows.append(
                {"": shape} | {f"{n}, ms": median(r[at] for r in rounds) for at, n in enumerate(SIZES)}
            )
            targets.append(at_most(f"200 over 20: {shape}", median(many / few for few, many in rounds), 12))
    return Table(f"The medians of {ROUNDS} rounds of {STEPS} steps, on SQLite.", rows, targets)


def _step_ms(replicas: int, in_a_fleet: int) -> float:
    with TemporaryDirectory(prefix="fleet-benchmark-") as home:
        socket = Path(home, "redis.sock")
        with Server(["redis-server", "--port", "0", "--unixsocket", str(socket), "--save", ""], {}) as server:
            server.wait_until(socket.exists)
            os.environ.pop("DATABASE_URL", None)
            os.environ.update(FLEETOPS_HOME=home, REDIS_URL=(url := f"unix://{socket}"))
            _set_up(replicas, in_a_fleet)
            return _time_steps(connect(url), replicas)


def _set_up(replicas: int, in_a_fleet: int) -> None:
    os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
    django.setup()
    from fleetops.access.models import User
    from fleetops.celery import app
    from fleetops.fleets.lifecycle import add_fleet
    from fleetops.fleets.proposals import Proposal
    from fleetops.supervisor.preflight import prepare_storage

    app.set_default()
    settings.HOME.create()
    prepare_storage(settings.HOME)
    settings.SECRET_KEY = settings.HOME.secret_key.read_text()
    admin = User.objects.create_superuser("admin")
    for number in range(replicas // in_a_fleet):
        add_fleet(admin, f"fleet-{number}", Proposal(in_a_fleet, "A benchmark."), command="server {port}")


def _time_steps(redis: Redis, replicas: int) -> float:
    from fleetops.fleets.controller.reconcile import reconcile
    from fleetops.fleets.models import LOCAL_NODE, Replica

    nodes = [LOCAL_NODE, *(f"node-{number}" for number in range(1, replicas // REPLICAS_A_NODE))]
    start = ColdStart(seconds=3, kind=StartKind.FRESH, phases={})
    ready = ReplicaReport(
        state=ReplicaState.READY, url="http://127.0.0.1:1/v1", model="paced", pid=2, cold_start=start
    )
    times: list[float] = []
    while len(times) < STEPS:
        live = list(Replica.objects.live())
        for node in nodes:
            own = {replica.id: ready for replica in live if replica.node == node}
            report = NodeReport(at=shared_time(redis), cores=8, allows_commands=True, replicas=own)
            redis.hset(redis_keys.NODE_REPORTS, node, report.model_dump_json(exclude_defaults=True))
        began = time.perf_counter()
        reconcile(redis)
        if sum(replica.state == ReplicaState.READY for replica in live) == replicas:
            times.append(time.perf_counter() - began)
    return 1000 * median(times)
