"""Replays requests in an open loop: each is sent when it is due, even if earlier ones are unanswered."""

import asyncio
import gc
import time
from collections import Counter
from collections.abc import Sequence

from benchmarks.router.clients.calls import Call, Request, connect, make
from benchmarks.router.clock import sleep_until
from benchmarks.router.contestants.entry import Router

WARM_UP = [Request(-1 - index, index / 20, 100, 2) for index in range(40)]


class FellBehind(Exception):
    """So many requests are open that the rest of the run would show nothing more."""


async def replay(router: Router, requests: Sequence[Request], timeout_s: float, max_open: int) -> list[Call]:
    calls = []
    open_calls: set[asyncio.Task[None]] = set()
    crashes: list[BaseException] = []

    def close(task: asyncio.Task[None]) -> None:
        open_calls.remove(task)
        if not task.cancelled() and (crash := task.exception()):
            crashes.append(crash)

    # A garbage collection here would count as the router's latency.
    gc.disable()
    async with connect(router) as session:
        started_at = time.monotonic()
        try:
            for request in requests:
                calls.append(call := Call(request, started_at + request.arrival_s))
                await sleep_until(call.due_at)
                if len(open_calls) >= max_open:
                    raise FellBehind(f"{max_open} requests were open, {request.arrival_s:.0f} s in")
                open_calls.add(task := asyncio.create_task(make(session, call, timeout_s)))
                task.add_done_callback(close)
            await asyncio.gather(*open_calls)
        finally:
            gc.enable()
            for task in open_calls:
                task.cancel()
            await asyncio.gather(*open_calls, return_exceptions=True)
    if crashes:
        raise crashes[0]
    return calls


async def warm_up(router: Router) -> None:
    await replay(router, WARM_UP, timeout_s=60, max_open=len(WARM_UP))


def errors_of(calls: Sequence[Call]) -> str:
    errors = Counter(call.error for call in calls if call.error)
    return ", ".join(f"{error} ({count:,})" for error, count in errors.most_common())
