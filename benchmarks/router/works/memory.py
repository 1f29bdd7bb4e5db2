"""Measures the memory that open streams cost a site."""

import asyncio
import time
from dataclasses import dataclass

import uvloop

from benchmarks.processes import Server
from benchmarks.report import Row, Table, Target, progress
from benchmarks.router.clients.calls import Call, Request, connect, make
from benchmarks.router.clients.replay import errors_of, warm_up
from benchmarks.router.clock import sleep_until
from benchmarks.router.contestants import site
from benchmarks.router.contestants.entry import Router, Setup
from benchmarks.router.options import Options
from benchmarks.router.upstreams.pacing import Pace
from benchmarks.router.upstreams.replicas import paced_replicas
from benchmarks.router.upstreams.text import CHARACTERS_PER_TOKEN

# About the median of the Azure trace.
PROMPT_TOKENS = 1000
TOKEN_S = 0.25
STREAMS_PER_SECOND = 100
LIMIT_MIB = 100
MIB = 2**20


@dataclass(frozen=True)
class Memory:
    # PSS grows when a forked worker copies shared pages. RSS is not affected by other programs.
    pss_mib: float
    rss_mib: float
    processes: int

    @classmethod
    def of(cls, server: Server) -> "Memory":
        sizes = [process.memory_full_info() for process in server.family()]
        return cls(sum(size.pss for size in sizes) / MIB, sum(size.rss for size in sizes) / MIB, len(sizes))

    def row(self, when: str) -> Row:
        return {"site": when, "PSS, MiB": self.pss_mib, "RSS, MiB": self.rss_mib, "processes": self.processes}


def measure(options: Options) -> Table:
    # Slots to spare, so that no stream waits for one.
    slots = min(options.streams, 4096)
    with paced_replicas(
        Pace(slots, tokens_per_chunk=1, prompt_token_s=0, output_token_s=TOKEN_S)
    ) as replicas:
        setup = Setup([replica.port for replica in replicas], slots, workers=1)
        with site.running(setup) as router:
            uvloop.run(warm_up(router))
            idle = Memory.of(router.server)
            progress(f"memory: opening {options.streams:,} streams")
            loaded, calls = uvloop.run(_open_streams(router, options.streams, options.tokens))

    open_streams = sum(_is_open_with(call, options.tokens) for call in calls)
    growth_mib = max(loaded.pss_mib - idle.pss_mib, loaded.rss_mib - idle.rss_mib)
    met = growth_mib < LIMIT_MIB and open_streams == options.streams
    return Table(
        f"One web worker. Each stream has a prompt of {PROMPT_TOKENS:,} tokens, has received at least "
        f"{options.tokens} chunks of one token, and gets another every {TOKEN_S} s.",
        [idle.row("idle"), loaded.row(f"with {open_streams:,} of {options.streams:,} streams open")],
        [Target("MiB more than idle, the greater of PSS and RSS", f"under {LIMIT_MIB}", growth_mib, met)],
        [f"Errors: {errors_of(calls) or 'none'}."],
    )


async def _open_streams(router: Router, streams: int, tokens: int) -> tuple[Memory, list[Call]]:
    timeout_s = streams / STREAMS_PER_SECOND + 2 * tokens * TOKEN_S + 30
    never_reached = round(2 * timeout_s / TOKEN_S)
    requests = [Request(n, n / STREAMS_PER_SECOND, PROMPT_TOKENS, never_reached) for n in range(streams)]
    started_at = time.monotonic()
    calls = [Call(request, started_at + request.arrival_s) for request in requests]
    async with connect(router) as session, asyncio.TaskGroup() as group:
        tasks = []
        for call in calls:
            await sleep_until(call.due_at)
            tasks.append(group.create_task(make(session, call, timeout_s)))
        for call, task in zip(calls, tasks, strict=True):
            while not (task.done() or _is_open_with(call, tokens)):
                await asyncio.wait([task], timeout=TOKEN_S)
        loaded = await asyncio.to_thread(Memory.of, router.server)
        for task in tasks:
            task.cancel()
    return loaded, calls


def _is_open_with(call: Call, tokens: int) -> bool:
    return not call.error and not call.finish_reasons and len(call.text) >= tokens * CHARACTERS_PER_TOKEN
