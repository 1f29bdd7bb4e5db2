"""Checks that every request gets its correct answer while replicas are killed, hung and drained."""

import asyncio
import random

import uvloop

from benchmarks.report import Row, Table, at_most
from benchmarks.router.clients.calls import Call, Request
from benchmarks.router.clients.replay import errors_of, replay
from benchmarks.router.contestants.entry import Router, Setup
from benchmarks.router.contestants.site import site
from benchmarks.router.options import Options
from benchmarks.router.upstreams.replicas import REPLICAS, SLOTS, pace_for, paced_replicas
from benchmarks.router.works.injection import FAULT_S, Injector

REQUESTS_PER_SECOND = 50
LOAD = 0.5
TOKENS_PER_CHUNK = 16
STALL = "2s"
TIMEOUT_S = 30


def measure(options: Options) -> Table:
    requests = _requests(options.requests)
    with paced_replicas(pace_for(requests, LOAD, TOKENS_PER_CHUNK)) as replicas:
        setup = Setup([replica.port for replica in replicas], SLOTS, workers=2)
        with site(setup, "--stall", STALL) as (router, commands):
            injector = Injector(replicas, commands)
            calls = uvloop.run(_replay(router, requests, injector))

    injected = ", ".join(f"{times} {name}" for name, times in injector.injected.items())
    streamed = [call for call in calls if call.request.stream]
    unstreamed = [call for call in calls if not call.request.stream]
    return Table(
        f"{len(calls):,} requests at {REQUESTS_PER_SECOND} a second, through two web workers to {REPLICAS} "
        f"replicas of {SLOTS} slots at {LOAD:.0%} load, with --stall {STALL}. Faults of {FAULT_S} s: "
        f"{injected or 'none'}. A request hangs if it has not ended after {TIMEOUT_S} s.",
        [_row("streamed", streamed), _row("not streamed", unstreamed)],
        [
            at_most("requests that hung", sum(call.hung for call in calls), 0),
            at_most("wrong answers", sum(call.is_wrong() for call in calls), 0),
            at_most("failures before any output", sum(map(_failed_before_output, calls)), 0),
        ],
        [_resumption(streamed), f"Errors: {errors_of(calls) or 'none'}."],
    )


def _requests(count: int) -> list[Request]:
    chance = random.Random(0)
    requests = []
    arrival_s = 0.0
    for serial in range(count):
        arrival_s += chance.expovariate(REQUESTS_PER_SECOND)
        # A few outlast the stall limit. Unstreamed, they are silent for that long on a healthy replica.
        output_tokens = chance.randint(1500, 2500) if chance.random() < 0.01 else chance.randint(1, 400)
        stream, is_chat = chance.random() < 0.7, chance.random() < 0.8
        requests.append(Request(serial, arrival_s, chance.randint(2, 2000), output_tokens, stream, is_chat))
    return requests


async def _replay(router: Router, requests: list[Request], injector: Injector) -> list[Call]:
    calls, _ = await asyncio.gather(
        replay(router, requests, TIMEOUT_S, max_open=len(requests)),
        injector.run_for(requests[-1].arrival_s),
    )
    return calls


def _failed_before_output(call: Call) -> bool:
    return bool(call.error) and not call.text


def _row(kind: str, calls: list[Call]) -> Row:
    return {
        "requests": kind,
        "sent": len(calls),
        "right": sum(not call.error and not call.is_wrong() for call in calls),
        "wrong": sum(call.is_wrong() for call in calls),
        "failed before output": sum(map(_failed_before_output, calls)),
        "failed after output": sum(bool(call.error and call.text) for call in calls),
        "of the failed, hung": sum(call.hung for call in calls),
        "slowest answer, s": max((call.latency_s for call in calls if not call.error), default=None),
    }


def _resumption(streamed: list[Call]) -> str:
    cut = [call for call in streamed if len(call.fingerprints) > 1 or (call.error and call.text)]
    resumed = sum(not call.error and not call.is_wrong() for call in cut)
    if not cut:
        return "No stream was cut."
    return f"Resumed: {resumed} of the {len(cut)} streams cut after some output ({resumed / len(cut):.0%})."
