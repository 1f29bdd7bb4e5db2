"""Measures a server directly, with no router: its first tokens when idle, and its capacity."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from statistics import linear_regression, median

import aiohttp

from benchmarks.router.clients.calls import Call, Request, make
from benchmarks.router.loopback import url_of

IDLE_ROUNDS = 3
TIMEOUT_S = 120


async def idle_first_token(port: int, requests: Sequence[Request]) -> Callable[[Request], float]:
    """Returns the time to a request's first token on an idle server, as a line through two prompt lengths."""
    lengths = [extreme(each.prompt_tokens for each in requests) for extreme in (min, max)]
    times_s = []
    async with _connect(port) as session:
        for length in lengths:
            probe = replace(requests[0], prompt_tokens=length, output_tokens=2, stream=True)
            # Each has a serial of its own, so that none finds its prompt in a cache.
            probes = [replace(probe, serial=-length * IDLE_ROUNDS - index) for index in range(IDLE_ROUNDS)]
            times_s.append(median([(await _answered(session, each)).first_token_s for each in probes]))
    line = linear_regression(lengths, times_s)
    return lambda request: line.intercept + line.slope * request.prompt_tokens


async def output_tokens_per_s(port: int, requests: Iterator[Request], callers: int, for_s: float) -> float:
    """Keeps the server full with a closed loop.

    Each caller's rate is taken between two of its answers, while all the others are still calling.
    """
    rates: list[float] = []

    async def keep_calling(session: aiohttp.ClientSession) -> None:
        await _answered(session, next(requests))
        began_at, tokens = time.monotonic(), 0
        while (elapsed_s := time.monotonic() - began_at) < for_s:
            tokens += (await _answered(session, next(requests))).request.output_tokens
        rates.append(tokens / elapsed_s)
        while len(rates) < callers:
            await _answered(session, next(requests))

    async with _connect(port) as session:
        await asyncio.gather(*(keep_calling(session) for _ in range(callers)))
    return sum(rates)


def _connect(port: int) -> aiohttp.ClientSession:
    # llama-server closes a connection after a stream, without saying so.
    return aiohttp.ClientSession(url_of(port), connector=aiohttp.TCPConnector(limit=0, force_close=True))


async def _answered(session: aiohttp.ClientSession, request: Request) -> Call:
    await make(session, call := Call(request, time.monotonic()), TIMEOUT_S)
    if call.error:
        raise SystemExit(f"A request that was sent straight to the engine failed: {call.error}.")
    return call
