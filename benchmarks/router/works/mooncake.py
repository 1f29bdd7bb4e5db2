"""Measures routing by cache on the prefixes of a real service's conversations."""

from dataclasses import replace

from benchmarks.report import Table
from benchmarks.router.clients import conversations
from benchmarks.router.clients.replay import replay
from benchmarks.router.options import Options
from benchmarks.router.upstreams.replicas import pace_for
from benchmarks.router.works.balancing import MAX_OPEN, TIMEOUT_S
from benchmarks.router.works.caching import LOAD, TOKENS_PER_CHUNK, compare

CACHE_TOKENS = 1_500_000
COMPRESSION = 20


def measure(names: list[str], options: Options) -> Table:
    assert options.mooncake
    compression = COMPRESSION / options.stretch
    requests = conversations.mooncake(options.mooncake, 60 * options.minutes, compression)
    if not (requests and requests[-1].arrival_s):
        raise SystemExit(f"{options.mooncake} has too few requests in its first {options.minutes:g} minutes.")
    pace = replace(pace_for(requests, LOAD, TOKENS_PER_CHUNK), cache_tokens=CACHE_TOKENS)
    traffic = (
        f"The first {len(requests):,} requests of Mooncake's conversation trace (kvcache-ai/Mooncake; the "
        f"Mooncake authors, FAST 2025; Apache-2.0), {compression:g} times as fast as recorded."
    )
    return compare(traffic, names, pace, lambda router: replay(router, requests, TIMEOUT_S, MAX_OPEN))
