"""The drills' load: API requests, page reads and entry writes, which continue through any fault."""

import asyncio
import json
import random
import secrets
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import aiohttp

from benchmarks.fleet.site import OUTPUT_TOKENS, PROMPT_TOKENS
from benchmarks.router.clients.calls import Call, Request, connect, make
from benchmarks.router.contestants.entry import Router
from benchmarks.router.upstreams.wire import MODEL

TIMEOUT_S = 60
MAX_IN_FLIGHT = 2000
PAGES_A_SECOND, ENTRIES_A_SECOND = 2, 1


@dataclass
class Results:
    """Counts requests, pages and writes by how they ended."""

    requests: Counter[str] = field(default_factory=Counter)
    pages: Counter[str] = field(default_factory=Counter)
    writes: Counter[str] = field(default_factory=Counter)
    slowest_s: float = 0
    # Each entry's text, by its number.
    acknowledged: dict[int, str] = field(default_factory=dict)


class Load:
    def __init__(self, router: Router, rate: float, entries_a_second: float) -> None:
        self._router, self._rates = router, (rate, PAGES_A_SECOND, entries_a_second)
        self._rng = random.Random(0)
        self.results, self.stop = Results(), threading.Event()

    async def run(self) -> None:
        async with connect(self._router) as self._session:
            await asyncio.gather(*map(self._repeat, (self._call, self._read, self._write), self._rates))

    async def _repeat(self, act: Callable[[], Awaitable[None]], rate: float) -> None:
        limit, due = asyncio.Semaphore(MAX_IN_FLIGHT), time.monotonic()

        async def act_once() -> None:
            await act()
            limit.release()

        async with asyncio.TaskGroup() as tasks:
            while not self.stop.is_set():
                await limit.acquire()
                tasks.create_task(act_once())
                due += min(5, self._rng.expovariate(rate))
                await asyncio.sleep(due - time.monotonic())

    async def _call(self) -> None:
        rng = self._rng
        lengths = (PROMPT_TOKENS, rng.randint(*OUTPUT_TOKENS))
        call = Call(Request(rng.getrandbits(40), 0, *lengths, rng.random() < 0.8), time.monotonic())
        await make(self._session, call, TIMEOUT_S)
        self.results.requests[
            "hung" if call.hung else "wrong" if call.is_wrong() else call.error or "ok"
        ] += 1
        self.results.slowest_s = max(self.results.slowest_s, call.elapsed_s())

    async def _read(self) -> None:
        self.results.pages[(await self._send("GET", "/", None))[0]] += 1

    async def _write(self) -> None:
        lesson = {"kind": "lesson", "fleet": MODEL, "title": "A drill", "text": secrets.token_hex(8)}
        ending, answer = await self._send("POST", "/api/entries/", lesson)
        self.results.writes[ending] += 1
        if ending == "ok":
            self.results.acknowledged[json.loads(answer)["seq"]] = lesson["text"]

    async def _send(self, method: str, path: str, body: object) -> tuple[str, bytes]:
        try:
            async with (
                asyncio.timeout(TIMEOUT_S),
                self._session.request(method, path, json=body) as response,
            ):
                return "ok" if response.ok else f"status {response.status}", await response.read()
        except TimeoutError:
            return "hung", b""
        except aiohttp.ClientError as error:
            return type(error).__name__, b""


@contextmanager
def under_load(router: Router, rate: float, entries_a_second: float = ENTRIES_A_SECOND) -> Iterator[Results]:
    load = Load(router, rate, entries_a_second)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(asyncio.run, load.run())
        try:
            yield load.results
        finally:
            load.stop.set()
        running.result()
