"""Callers that time out and retry: the `openai` package with its defaults, and plain aiohttp."""

import asyncio
import gc
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import aiohttp
import httpx2
import openai
import uvloop

from benchmarks.router.clock import sleep_until
from benchmarks.router.loopback import CHAT, url_of
from benchmarks.router.upstreams.text import prompt_of
from benchmarks.router.upstreams.wire import MODEL

TIMEOUT_S = 10
PROMPT_TOKENS, MAX_TOKENS = 100, 256
# One client has at most 1,000 connections, and its CPU time for each request grows with their number.
OPENAI_CLIENTS = 200


@dataclass
class Call:
    """What one caller wants, over all its attempts. Its times run from the start of the load."""

    serial: int
    arrival_s: float
    output_tokens: int
    is_light: bool = False
    attempts: int = 0
    lateness_s: float = 0
    answered_s: float = math.inf

    def body(self) -> dict[str, Any]:
        """As with a real model, `max_tokens` does not say how long the answer will be."""
        prompt = f"{self.serial} in {self.output_tokens} tokens: {prompt_of(self.serial, PROMPT_TOKENS)}"
        return {"model": MODEL, "max_tokens": MAX_TOKENS, "messages": [{"role": "user", "content": prompt}]}


@dataclass(frozen=True)
class Callers:
    port: int
    keys: Sequence[str]
    light_key: str
    stream: bool
    is_plain: bool


# Returns whether the whole answer came.
Ask = Callable[[Call], Awaitable[bool]]
_current: ContextVar[Call] = ContextVar("call")


def send(callers: Callers, calls: list[Call], start_at: float) -> list[Call]:
    """Sends each call when it is due, however many are open, and returns them with their results."""
    uvloop.run(_send(callers, calls, start_at))
    return calls


async def _send(callers: Callers, calls: list[Call], start_at: float) -> None:
    async def make(call: Call, ask: Ask) -> None:
        call.lateness_s = time.monotonic() - start_at - call.arrival_s
        if await ask(call):
            call.answered_s = time.monotonic() - start_at

    connect = _plain if callers.is_plain else _openai
    async with AsyncExitStack() as stack:
        keys = [callers.light_key, *islice(cycle(callers.keys), max(OPENAI_CLIENTS, len(callers.keys)))]
        light, *others = [await stack.enter_async_context(connect(callers, key)) for key in keys]
        # A full garbage collection would delay the calls, so it is made rare and small.
        gc.freeze()
        gc.set_threshold(10_000, 10, 1000)
        chance = random.Random(0)
        async with asyncio.TaskGroup() as tasks:
            for call in calls:
                await sleep_until(start_at + call.arrival_s)
                tasks.create_task(make(call, light if call.is_light else chance.choice(others)))


@asynccontextmanager
async def _openai(callers: Callers, key: str) -> AsyncIterator[Ask]:
    async def count_attempt(_: httpx2.Request) -> None:
        _current.get().attempts += 1

    async def ask(call: Call) -> bool:
        _current.set(call)
        with suppress(openai.APIError, httpx2.TransportError):
            if not callers.stream:
                return bool((await chat.create(**call.body())).choices[0].finish_reason)
            async with await chat.create(**call.body(), stream=True) as chunks:
                return any([choice.finish_reason async for chunk in chunks for choice in chunk.choices])
        return False

    # Loading certificates for each client would take seconds, and plain HTTP needs none.
    http = openai.DefaultAsyncHttpxClient(
        verify=False, trust_env=False, event_hooks={"request": [count_attempt]}
    )
    url = f"{url_of(callers.port)}/v1"
    async with openai.AsyncOpenAI(base_url=url, api_key=key, timeout=TIMEOUT_S, http_client=http) as client:
        # Its first use imports much of the package.
        chat = client.chat.completions
        yield ask


@asynccontextmanager
async def _plain(callers: Callers, key: str) -> AsyncIterator[Ask]:
    """Retries as often as `openai` does, but states no timeout or retry count, and reads no hints."""

    async def ask(call: Call) -> bool:
        for retry in range(openai.DEFAULT_MAX_RETRIES + 1):
            await asyncio.sleep(0.5 * retry * random.uniform(0.75, 1))
            call.attempts += 1
            with suppress(TimeoutError, aiohttp.ClientError):
                async with session.post(CHAT, json=call.body(), raise_for_status=True) as response:
                    return bool((await response.json())["choices"][0]["finish_reason"])
        return False

    async with aiohttp.ClientSession(
        url_of(callers.port),
        headers={"Authorization": f"Bearer {key}"},
        connector=aiohttp.TCPConnector(limit=0),
        # By default it rounds long timeouts up to a whole second.
        timeout=aiohttp.ClientTimeout(total=TIMEOUT_S, ceil_threshold=math.inf),
    ) as session:
        yield ask
