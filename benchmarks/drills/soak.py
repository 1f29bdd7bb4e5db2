"""The soak test: a long run under load, in which memory, descriptors and Redis keys must not grow."""

import time
from collections import defaultdict
from statistics import median

from benchmarks.drills.load import under_load
from benchmarks.drills.site import DrillSite
from benchmarks.report import Row, Table, at_most, progress
from serving.protocol.redis_clients import connect

# Requests a second: ten times the mean of the demo's day.
RATE = 41.2
REPLICAS = 8
SAMPLE_INTERVAL_S = 10
# The first part fills caches, so the last is compared with the second.
PARTS = 6
ALLOWED_GROWTH = 1.05


def soak(site: DrillSite, minutes: float) -> Table:
    site.add_fleet("--fixed", str(REPLICAS), "--cycle", "5m")
    site.up.wait_until(lambda: site.fleet().get("ready") == REPLICAS)
    parts, processes = list[defaultdict[str, list[float]]](), set(site.processes())
    with under_load(site.router, RATE, entries_a_second=0.2) as results:
        for number in range(PARTS):
            progress(f"Part {number + 1} of {PARTS}")
            parts.append(part := defaultdict[str, list[float]](list))
            ends_at = time.monotonic() + 60 * minutes / PARTS
            while time.monotonic() < ends_at:
                time.sleep(SAMPLE_INTERVAL_S)
                for name, amount in _sample(site).items():
                    part[name].append(amount)
    medians = {name: [median(part[name]) for part in parts] for name in sorted(parts[0])}
    headings = [f"to minute {minutes * (number + 1) / PARTS:g}" for number in range(PARTS)]
    rows: list[Row] = [{"": name} | dict(zip(headings, own, strict=True)) for name, own in medians.items()]
    targets = [
        at_most(f"{name}: last over second", own[-1] / own[1], ALLOWED_GROWTH)
        for name, own in medians.items()
    ]
    targets.append(at_most("requests that failed", results.requests.total() - results.requests["ok"], 0))
    targets.append(at_most("processes that were replaced", len(processes - set(site.processes())), 0))
    method = (
        f"{results.requests.total():,} requests, {RATE:.0f} a second, on {REPLICAS} paced replicas. Medians."
    )
    return Table(
        method, rows, targets, [f"Requests: {dict(results.requests)}. Pages: {dict(results.pages)}."]
    )


def _sample(site: DrillSite) -> dict[str, float]:
    redis = connect(site.redis.url)
    found = defaultdict(
        float, {"Redis, keys": redis.dbsize(), "Redis, MiB": redis.info()["used_memory"] / 2**20}
    )
    for process, role in site.roles().items():
        if role != "replica":
            found[f"{role}, MiB"] += process.memory_info().rss / 2**20
            found["descriptors"] += process.num_fds()
    return found
