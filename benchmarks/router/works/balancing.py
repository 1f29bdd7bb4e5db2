"""Measures how well a router balances real traffic: `trace`, and `slow`, in which one replica slows down."""

import asyncio
import math
from dataclasses import dataclass

import uvloop

from benchmarks.report import Row, Table, Target, at_most, percentile, progress, ratio
from benchmarks.router import cores
from benchmarks.router.clients import azure
from benchmarks.router.clients.calls import Call, Request
from benchmarks.router.clients.replay import FellBehind, errors_of, replay, warm_up
from benchmarks.router.contestants import lineup
from benchmarks.router.contestants.entry import Router, Setup
from benchmarks.router.options import Options
from benchmarks.router.upstreams.replicas import REPLICAS, SLOTS, Replica, pace_for, paced_replicas


@dataclass(frozen=True)
class Conditions:
    load: float
    slowdown: float


WORKS = {"trace": Conditions(load=0.6, slowdown=1), "slow": Conditions(load=0.5, slowdown=5)}
TOKENS_PER_CHUNK = 32
# A contestant with ten requests open for every slot is given up on.
MAX_OPEN = 10 * REPLICAS * SLOTS
TIMEOUT_S = 120
FIRST_TOKEN_P50 = "first token p50, ms"
FIRST_TOKEN_P99 = "first token p99, ms"
LATENCY_P99 = "latency p99, ms"


def measure(work: str, names: list[str], options: Options) -> Table:
    assert options.trace
    conditions = WORKS[work]
    requests = azure.read(options.trace, options.share, options.compression)
    duration_s = requests[-1].arrival_s
    pace = pace_for(requests, conditions.load, TOKENS_PER_CHUNK)

    rows: dict[str, Row] = {}
    notes = []
    for name in names:
        progress(f"{work}: {name}")
        with (
            paced_replicas(pace) as replicas,
            lineup.running(name, Setup([replica.port for replica in replicas], SLOTS, workers=2)) as router,
        ):
            uvloop.run(warm_up(router))
            cores.percent_busy_since_last_asked()
            try:
                calls = uvloop.run(_replay(router, requests, replicas[0], conditions.slowdown))
            except FellBehind as how:
                rows[name] = {"contestant": f"{name} (given up on)"}
                notes.append(f"Gave up on {name}: {how}.")
                continue
            rows[name] = row_of(name, calls, cores.percent_busy_since_last_asked())
            if errors := errors_of(calls):
                notes.append(f"Errors from {name}: {errors}.")

    first_token_s = percentile((pace.work_s(each.prompt_tokens, 1) for each in requests), 99)
    latency_s = percentile((pace.work_s(each.prompt_tokens, each.output_tokens) for each in requests), 99)
    slowed = f" One turns {conditions.slowdown:g} times slower after a third." if work == "slow" else ""
    return Table(
        f"{len(requests):,} streamed requests in {duration_s:.0f} s ({options.compression:g} times as fast "
        f"as recorded), on {REPLICAS} replicas of {SLOTS} slots at {conditions.load:.0%} load.{slowed} "
        f"With no waiting and at full speed, the p99 would be {1000 * first_token_s:.1f} ms to the first "
        f"token and {1000 * latency_s:.0f} ms to the last.",
        list(rows.values()),
        _targets(work, rows),
        notes,
    )


async def _replay(router: Router, requests: list[Request], victim: Replica, slowdown: float) -> list[Call]:
    async def slow_down() -> None:
        await asyncio.sleep(requests[-1].arrival_s / 3)
        await asyncio.to_thread(victim.set_condition, slowdown)

    calls, _ = await asyncio.gather(replay(router, requests, TIMEOUT_S, MAX_OPEN), slow_down())
    return calls


def row_of(name: str, calls: list[Call], cores_busy: list[float]) -> Row:
    good = [call for call in calls if not call.error and not call.is_wrong()]
    # What failed counts as never answered, so that refusing requests cannot improve a percentile.
    never = [math.inf] * (len(calls) - len(good))
    first_tokens_ms = [1000 * call.first_token_s for call in good] + never
    latencies_ms = [1000 * call.latency_s for call in good] + never
    return {
        "contestant": name,
        FIRST_TOKEN_P50: _finite(percentile(first_tokens_ms, 50)),
        FIRST_TOKEN_P99: _finite(percentile(first_tokens_ms, 99)),
        "latency p50, ms": _finite(percentile(latencies_ms, 50)),
        LATENCY_P99: _finite(percentile(latencies_ms, 99)),
        "failed or wrong": len(never),
        "client's lateness p99, ms": percentile((1000 * call.lateness_s for call in calls), 99),
        "all cores, % busy": sum(cores_busy) / len(cores_busy),
    }


def _finite(milliseconds: float) -> float | None:
    return milliseconds if math.isfinite(milliseconds) else None


def _targets(work: str, rows: dict[str, Row]) -> list[Target]:
    column = FIRST_TOKEN_P99 if work == "trace" else LATENCY_P99
    p99s = {name: p99 for name, row in rows.items() if isinstance(p99 := row.get(column), float)}
    best = min(filter(lineup.is_peer, p99s), key=p99s.__getitem__, default="none")
    over_best = ratio(p99s.get("fleetops"), p99s.get(best))
    if work == "slow":
        return [at_most(f"p99 latency, over the best peer's ({best})", over_best, 0.5)]
    over_round_robin = ratio(p99s.get("fleetops"), p99s.get("haproxy-roundrobin"))
    return [
        at_most("p99 first token, over haproxy-roundrobin's", over_round_robin, 0.5),
        at_most(f"p99 first token, over the best peer's ({best})", over_best, 1.1),
    ]
