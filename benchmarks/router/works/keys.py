"""Compares a site that has 5 API keys with one that has 5,000, and gets another every two seconds."""

import asyncio
import gc
import math
import os
import sqlite3
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.processes import FROM_THIS_CHECKOUT, PYTHON, Server, environment
from benchmarks.report import Row, Table, at_most, percentile, progress, ratio
from benchmarks.router import cores
from benchmarks.router.clients.calls import Request, connect
from benchmarks.router.clock import sleep_until
from benchmarks.router.contestants.entry import Router, Setup
from benchmarks.router.contestants.site import site
from benchmarks.router.loopback import CHAT, free_port
from benchmarks.router.options import Options
from benchmarks.router.works.memory import Memory

FEW, MANY = 5, 5000
CREATE_EVERY_S = 2
REQUESTS_PER_SECOND = 300
# Each round spans two of the site's samples.
ROUND_S = 10
IDLE_S = 10
# By then a site has stored its last requests.
SETTLE_S = 7
SLOTS = 256
BODY = Request(0, 0, 16, 16, stream=False).body()


@dataclass
class KeyedSite:
    router: Router
    home: Path
    key_maker: "subprocess.Popen[str]"
    size: int
    # For each round. Infinite for a request that failed.
    latencies_ms: list[list[float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        # The site already has the admin's key.
        self.keys = cycle([self.router.key, *self.create_keys(self.size - 1)])

    def create_keys(self, count: int) -> list[str]:
        assert self.key_maker.stdout
        print(count, file=self.key_maker.stdin, flush=True)
        if len(keys := self.key_maker.stdout.readline().split()) != count:
            raise SystemExit("Creating keys failed.")
        return keys

    def stored_bytes(self) -> int:
        in_use = "(page_count - freelist_count) * page_size"
        query = f"SELECT {in_use} FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        with closing(sqlite3.connect(self.home / "fleetops.sqlite3")) as database:
            return int(database.execute(query).fetchone()[0])


def measure(options: Options) -> Table:
    (site_core, load_core), port = cores.two_cores(), free_port()
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        command = [*PYTHON, "benchmarks.router.upstreams.instant", str(port)]
        upstream = stack.enter_context(Server(command, FROM_THIS_CHECKOUT, load_core))
        Router(upstream, port).wait_until_it_answers()
        sites = [stack.enter_context(_site_with(size, port, load_core)) for size in (FEW, MANY)]
        os.sched_setaffinity(0, {load_core})
        for each in sites:
            uvloop.run(_send(each, seconds=1))
        before = [each.stored_bytes() for each in sites]
        for number in range(1, options.rounds + 1):
            progress(f"keys: round {number} of {options.rounds}")
            for each in sites:
                cores.move(each.router.server, site_core)
                each.latencies_ms.append(uvloop.run(_send(each, ROUND_S)))
                cores.move(each.router.server, load_core)
        time.sleep(SETTLE_S)
        grown = [each.stored_bytes() - stored for each, stored in zip(sites, before, strict=True)]
        rows = list(map(_row, sites, grown, _idle_percents(sites)))
    few_ms, many_ms = (_pooled(each, 99) for each in sites)
    return Table(
        f"{REQUESTS_PER_SECOND} requests a second to an instant upstream, each with the next key in turn. "
        f"Each key has its own user. The larger site gets a new user and key every {CREATE_EVERY_S} s. "
        "A site has one web worker and one core. "
        f"Percentiles are of all requests in {options.rounds} interleaved rounds of {ROUND_S} s.",
        rows,
        [at_most(f"p99 with {MANY:,} keys, over that with {FEW}", ratio(many_ms, few_ms), 2)],
        rounds=[
            {"keys": each.size, "p99_ms": percentile(own, 99)} for each in sites for own in each.latencies_ms
        ],
    )


@contextmanager
def _site_with(size: int, upstream_port: int, core: int) -> Iterator[KeyedSite]:
    progress(f"keys: starting a site with {size:,} keys")
    with (
        site(Setup([upstream_port], SLOTS, workers=1)) as (router, commands),
        subprocess.Popen(
            ["taskset", "--cpu-list", str(core), *PYTHON, "benchmarks.router.key_maker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment(commands.variables),
            text=True,
        ) as key_maker,
    ):
        keyed = KeyedSite(router, Path(commands.home), key_maker, size)
        cores.move(router.server, core)
        yield keyed


async def _send(keyed: KeyedSite, seconds: int) -> list[float]:
    """An open loop: a request's time runs from when it was due."""

    async def call(session: aiohttp.ClientSession, due_at: float) -> float:
        headers = {"Authorization": f"Bearer {next(keyed.keys)}"}
        try:
            async with asyncio.timeout(60), session.post(CHAT, json=BODY, headers=headers) as response:
                await response.read()
        except (TimeoutError, aiohttp.ClientError):
            return math.inf
        return 1000 * (time.monotonic() - due_at) if response.status == 200 else math.inf

    # A garbage collection here would count as the router's latency.
    gc.disable()
    async with connect(keyed.router) as session, asyncio.TaskGroup() as group:
        started_at, calls = time.monotonic(), []
        for number in range(seconds * REQUESTS_PER_SECOND):
            await sleep_until(due_at := started_at + number / REQUESTS_PER_SECOND)
            calls.append(group.create_task(call(session, due_at)))
            if keyed.size == MANY and number % (CREATE_EVERY_S * REQUESTS_PER_SECOND) == 0:
                group.create_task(asyncio.to_thread(keyed.create_keys, 1))
    gc.enable()
    return [each.result() for each in calls]


def _idle_percents(sites: list[KeyedSite]) -> list[float]:
    before_s = [each.router.server.cpu_s() for each in sites]
    time.sleep(IDLE_S)
    return [100 * (each.router.server.cpu_s() - s) / IDLE_S for each, s in zip(sites, before_s, strict=True)]


def _pooled(keyed: KeyedSite, percent: float) -> float:
    return percentile((ms for own in keyed.latencies_ms for ms in own), percent)


def _row(keyed: KeyedSite, grown_bytes: int, idle_percent: float) -> Row:
    by_round, requests = (
        [percentile(own, 99) for own in keyed.latencies_ms],
        sum(map(len, keyed.latencies_ms)),
    )
    return {
        "keys": keyed.size,
        "median, ms": _pooled(keyed, 50),
        "p99, ms": _pooled(keyed, 99),
        "p99 by round": f"{min(by_round):.1f}-{max(by_round):.1f}",
        "failed": sum(own.count(math.inf) for own in keyed.latencies_ms),
        "idle CPU, % of a core": idle_percent,
        "database growth, bytes a request": grown_bytes / requests,
        "PSS, MiB": Memory.of(keyed.router.server).pss_mib,
    }
