"""Reads an engine's own figures for its queue, its KV cache and its limits."""

from dataclasses import dataclass

from serving.node.health.probes import Prober


@dataclass(frozen=True)
class EngineStats:
    """One reading of an engine. A figure that it does not report is None."""

    # Its name for people, such as "vLLM".
    engine: str
    running: int | None = None
    # Accepted and not running. This includes requests that were preempted.
    waiting: int | None = None
    # The most requests that it is configured to run at once.
    max_running: int | None = None
    # The size of a KV cache that its requests share.
    kv_tokens: int | None = None
    # The share of the KV cache that running requests use, from 0 to 1. Evictable blocks count as free.
    kv_usage: float | None = None
    # Counters since the engine started.
    preemptions: int | None = None
    cache_queried_tokens: int | None = None
    cached_tokens: int | None = None


class StatsReader:
    def __init__(self, prober: Prober) -> None:
        self._prober = prober

    async def read(self) -> EngineStats | None:
        """Returns None if the server reports nothing. Raises ProbeFailed if it does, but did not answer."""
        return None
