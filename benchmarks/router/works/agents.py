"""Measures routing by cache for agents, each of which sends its next turn some time after the last answer."""

import asyncio
import gc
import random
import time
from dataclasses import replace
from itertools import pairwise
from statistics import fmean

from benchmarks.report import Table
from benchmarks.router.clients import conversations
from benchmarks.router.clients.calls import Call, connect, make
from benchmarks.router.clients.conversations import SYSTEM_TOKENS, Turn
from benchmarks.router.clock import sleep_until
from benchmarks.router.contestants.entry import Router
from benchmarks.router.options import Options
from benchmarks.router.upstreams.pacing import Pace
from benchmarks.router.upstreams.replicas import REPLICAS, SLOTS
from benchmarks.router.works.balancing import TIMEOUT_S
from benchmarks.router.works.caching import LOAD, TOKENS_PER_CHUNK, compare

AGENTS, TURNS = 32, 12
# Enough for a replica's share of the agents, and far too little for all of them.
CACHE_TOKENS = 100_000
COMPRESSION = 10


def measure(names: list[str], options: Options) -> Table:
    chance = random.Random(options.seed)
    agents = conversations.agents(AGENTS, TURNS, chance)
    pace = replace(Pace(SLOTS, TOKENS_PER_CHUNK), cache_tokens=CACHE_TOKENS).scaled(
        options.stretch / COMPRESSION
    )
    turn_s = fmean(
        pace.work_s(turn.prompt_tokens - last.prompt_tokens - last.output_tokens, turn.output_tokens)
        for turns in agents
        for last, turn in pairwise(turns)
    )
    period_s = turn_s * AGENTS / (LOAD * REPLICAS * SLOTS)
    # The agents start within two turns of each other. After that, a pause is the time that a tool takes.
    pauses_s = [
        [chance.uniform(0, 2 * period_s)] + [chance.uniform(0, 2 * (period_s - turn_s)) for _ in turns[1:]]
        for turns in agents
    ]
    longest = max(turns[-1].prompt_tokens for turns in agents)
    traffic = (
        f"{AGENTS} agents of {TURNS} turns share a system prompt of {SYSTEM_TOKENS:,} tokens, and their "
        f"prompts grow to at most {longest:,}."
    )
    return compare(traffic, names, pace, lambda router: _converse(router, agents, pauses_s))


async def _converse(router: Router, agents: list[list[Turn]], pauses_s: list[list[float]]) -> list[Call]:
    calls = []

    async def run_agent(turns: list[Turn], its_pauses_s: list[float]) -> None:
        for turn, pause_s in zip(turns, its_pauses_s, strict=True):
            calls.append(call := Call(turn, time.monotonic() + pause_s))
            await sleep_until(call.due_at)
            await make(session, call, TIMEOUT_S)

    # A garbage collection here would count as the router's latency.
    gc.disable()
    try:
        async with connect(router) as session:
            await asyncio.gather(*map(run_agent, agents, pauses_s))
    finally:
        gc.enable()
    return calls
