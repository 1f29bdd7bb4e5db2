"""The demo model's cold start, forked from a standby and as a fresh process."""

import asyncio
import time
from statistics import median

import psutil

from benchmarks.engine.options import MODEL as DEMO_MODEL
from benchmarks.fleet.site import Site, empty_site
from benchmarks.report import Row, Table, at_most, progress
from benchmarks.router.clients.calls import Call, Request, connect, make
from benchmarks.router.upstreams.wire import MODEL
from serving.weights import folder_of, obtain

ROUNDS = 5
KINDS = {"forked": "--standby", "fresh": "--no-standby"}
ORDERED, WOKEN, IDLE, USED = "ordered, s", "woken, s", "private MiB, idle", "after 8 requests"
MIB = 2**20


def measure() -> Table:
    rounds: dict[str, list[dict[str, float]]] = {kind: [] for kind in KINDS}
    with empty_site() as site:
        model = str(folder_of(obtain(DEMO_MODEL)))
        site.run("fleet", "add", MODEL, "--model", model, "--fixed", "0", "--no-standby")
        for _ in range(ROUNDS):
            for kind, flag in KINDS.items():
                site.run("fleet", "set", MODEL, flag)
                rounds[kind].append(_round(site, kind))
                progress(f"{kind}: {rounds[kind][-1]}")
    rows: list[Row] = [
        {"start": kind} | {name: median(each[name] for each in own) for name in own[0]}
        for kind, own in rounds.items()
    ]
    pairs = list(zip(rounds["forked"], rounds["fresh"], strict=True))
    targets = [
        at_most(f"forked over fresh: {name}", median(ours[name] / fresh[name] for ours, fresh in pairs), 0.25)
        for name in (ORDERED, WOKEN, IDLE)
    ]
    return Table(f"{DEMO_MODEL}, the medians of {ROUNDS} interleaved rounds.", rows, targets)


def _round(site: Site, kind: str) -> dict[str, float]:
    figures = {"standby MiB": _scale_to_zero(site, kind)}
    site.run("decide", MODEL, "--fixed", "1", "--why", "Start.")
    # Asking for the status would take a core from the start.
    asyncio.run(_ask(site, 1))
    (replica,) = site.fleet()["replicas"]
    assert replica["start_kind"] == kind
    process = psutil.Process(replica["pid"])
    figures |= {ORDERED: replica["cold_start_s"], IDLE: process.memory_full_info().uss / MIB}
    asyncio.run(_ask(site, 8, output_tokens=32))
    figures[USED] = process.memory_full_info().uss / MIB
    _scale_to_zero(site, kind)
    return figures | {WOKEN: asyncio.run(_ask(site, 1))} | dict(replica["phases"])


def _scale_to_zero(site: Site, kind: str) -> float:
    """Scales the fleet to zero, and returns the standby's memory in MiB."""
    site.run("decide", MODEL, "--fixed", "0", "--why", "Stop.")
    site.await_ready(0)
    site.run("decide", MODEL, "--floor", "0", "--ceiling", "1", "--why", "Sleep.")
    site.router.server.wait_until(
        lambda: [each["ready"] for each in site.fleet()["standbys"]] == [True] * (kind == "forked")
    )
    return float(sum(each["memory_bytes"] for each in site.fleet()["standbys"]) / MIB)


async def _ask(site: Site, count: int, output_tokens: int = 1) -> float:
    """Sends `count` requests at once, and returns the longest latency."""
    async with connect(site.router) as session:
        calls = [Call(Request(serial, 0, 8, output_tokens), time.monotonic()) for serial in range(count)]
        await asyncio.gather(*(make(session, call, 120) for call in calls))
    if errors := [call.error for call in calls if call.error]:
        raise SystemExit(f"A request failed: {errors[0]}")
    return max(call.latency_s for call in calls)
