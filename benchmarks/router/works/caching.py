"""Runs a work on replicas with bounded prefix caches, and judges how well each router used them."""

from collections.abc import Callable, Coroutine

import uvloop

from benchmarks.report import Row, Table, Target, at_most, progress, ratio
from benchmarks.router import cores
from benchmarks.router.clients.calls import Call
from benchmarks.router.clients.replay import FellBehind, errors_of, warm_up
from benchmarks.router.contestants import lineup
from benchmarks.router.contestants.entry import Router, Setup
from benchmarks.router.upstreams.pacing import Pace
from benchmarks.router.upstreams.replicas import REPLICAS, SLOTS, Replica, paced_replicas
from benchmarks.router.works.balancing import FIRST_TOKEN_P50, FIRST_TOKEN_P99, row_of

LOAD = 0.5
TOKENS_PER_CHUNK = 64
CACHED = "prompt text cached, %"


def compare(
    traffic: str, names: list[str], pace: Pace, send: Callable[[Router], Coroutine[None, None, list[Call]]]
) -> Table:
    rows: dict[str, Row] = {}
    notes = []
    for name in names:
        progress(name)
        with (
            paced_replicas(pace) as replicas,
            lineup.running(name, Setup([replica.port for replica in replicas], SLOTS, workers=2)) as router,
        ):
            uvloop.run(warm_up(router))
            read_before, cached_before = _tokens(replicas)
            cores.percent_busy_since_last_asked()
            try:
                calls = uvloop.run(send(router))
            except FellBehind as how:
                rows[name] = {"contestant": f"{name} (given up on)"}
                notes.append(f"Gave up on {name}: {how}.")
                continue
            row = row_of(name, calls, cores.percent_busy_since_last_asked())
            read, cached = _tokens(replicas)
            rows[name] = {"contestant": name, CACHED: 100 * (cached - cached_before) / (read - read_before)}
            rows[name] |= row
            if errors := errors_of(calls):
                notes.append(f"Errors from {name}: {errors}.")
    return Table(
        f"{traffic} There are {REPLICAS} replicas of {SLOTS} slots, at about {LOAD:.0%} load. Each caches "
        f"{pace.cache_tokens:,} tokens, reads {1 / pace.prompt_token_s:,.0f} a second, and counts what it "
        "found cached. Every request has a session id for its conversation, which fleetops does not read.",
        list(rows.values()),
        _targets(rows),
        notes,
    )


def _tokens(replicas: list[Replica]) -> tuple[int, int]:
    read, cached = zip(*(replica.prompt_and_cached_tokens() for replica in replicas), strict=True)
    return sum(read), sum(cached)


def _targets(rows: dict[str, Row]) -> list[Target]:
    def figures(column: str) -> dict[str, float]:
        return {name: cell for name, row in rows.items() if isinstance(cell := row.get(column), float)}

    shares = figures(CACHED)
    gap = shares["pinning"] - shares["fleetops"] if {"pinning", "fleetops"} <= shares.keys() else None
    targets = [at_most("points of cached share below pinning", gap, 3)]
    for label, column in (("p50", FIRST_TOKEN_P50), ("p99", FIRST_TOKEN_P99)):
        times = figures(column)
        peers = [name for name in times if name.startswith("vllm-router")]
        best = min(peers, key=times.__getitem__, default="none")
        over_best = ratio(times.get("fleetops"), times.get(best))
        targets.append(at_most(f"{label} first token, over vllm-router's best ({best})", over_best, 1))
    return targets
