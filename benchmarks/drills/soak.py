"""A long run, in which nothing may grow."""

import time
from collections import defaultdict
from statistics import median

import numpy as np

from benchmarks.drills.load import under_load
from benchmarks.drills.stage import Stage
from benchmarks.report import Row, Table, at_most, progress
from fleetops.cli.demo.tour import SHAPE
from serving.protocol.redis_clients import connect

# Ten times the mean of the demo's day.
RATE = 10 * float(np.trapezoid(list(SHAPE.values()), list(SHAPE)))
REPLICAS = 8
LOOK_EVERY_S = 10
# The first fills caches, and each later one is compared with the second.
PARTS = 6
ALLOWED_GROWTH = 1.05


def soak(stage: Stage, minutes: float) -> Table:
    stage.add_fleet("--fixed", str(REPLICAS), "--cycle", "5m")
    stage.up.wait_until(lambda: stage.fleet().get("ready") == REPLICAS)
    parts, processes = list[defaultdict[str, list[float]]](), set(stage.processes())
    with under_load(stage.router, RATE, entries_a_second=0.2) as seen:
        for number in range(PARTS):
            progress(f"Part {number + 1} of {PARTS}")
            parts.append(part := defaultdict[str, list[float]](list))
            ends_at = time.monotonic() + 60 * minutes / PARTS
            while time.monotonic() < ends_at:
                time.sleep(LOOK_EVERY_S)
                for name, amount in _look(stage).items():
                    part[name].append(amount)
    medians = {name: [median(part[name]) for part in parts] for name in sorted(parts[0])}
    headings = [f"to minute {minutes * (number + 1) / PARTS:g}" for number in range(PARTS)]
    rows: list[Row] = [{"": name} | dict(zip(headings, own, strict=True)) for name, own in medians.items()]
    targets = [
        at_most(f"{name}: last over second", own[-1] / own[1], ALLOWED_GROWTH)
        for name, own in medians.items()
    ]
    targets.append(at_most("requests that failed", seen.requests.total() - seen.requests["ok"], 0))
    targets.append(at_most("processes that were replaced", len(processes - set(stage.processes())), 0))
    method = (
        f"{seen.requests.total():,} requests, {RATE:.0f} a second, on {REPLICAS} paced replicas. Medians."
    )
    return Table(method, rows, targets, [f"Requests: {dict(seen.requests)}. Pages: {dict(seen.pages)}."])


def _look(stage: Stage) -> dict[str, float]:
    redis = connect(stage.redis.url)
    found = defaultdict(
        float, {"Redis, keys": redis.dbsize(), "Redis, MiB": redis.info()["used_memory"] / 2**20}
    )
    for process, role in stage.roles().items():
        if role != "replica":
            found[f"{role}, MiB"] += process.memory_info().rss / 2**20
            found["descriptors"] += process.num_fds()
    return found
