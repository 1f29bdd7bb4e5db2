"""Finds out which engine a server is, and reads its own figures for its queue, KV cache and limits."""

import time
from collections.abc import Callable
from math import inf

from serving.node.capacity.readers.base import EngineReader
from serving.node.capacity.readers.base import EngineStats as EngineStats
from serving.node.capacity.readers.built_in import BuiltInReader
from serving.node.capacity.readers.llama_cpp import LlamaCppReader
from serving.node.capacity.readers.sglang import SglangReader
from serving.node.capacity.readers.vllm import VllmReader
from serving.node.health.probes import ProbeFailed, Prober

# llama.cpp is first, because the others ask for /metrics, which would wake it.
READERS: tuple[type[EngineReader], ...] = (LlamaCppReader, VllmReader, BuiltInReader, SglangReader)
# The pause before a server is asked again which engine it is. It doubles while the server fails to answer.
MIN_PAUSE_S, MAX_PAUSE_S = 1, 300


class StatsReader:
    def __init__(self, prober: Prober, clock: Callable[[], float] = time.monotonic) -> None:
        self._prober, self._clock = prober, clock
        self._reader: EngineReader | None = None
        self._search_at = -inf
        self._pause_s: float = MIN_PAUSE_S
        self._has_reported = False

    async def read(self, idle: bool = False) -> EngineStats | None:
        """Returns None if the server reports nothing. Raises ProbeFailed if it does, but did not answer.

        `idle` says that it has no request in flight. Then nothing is asked that would keep it from sleeping.
        """
        now = self._clock()
        if self._reader:
            try:
                if stats := await self._reader.read(now, idle):
                    return stats
            except ProbeFailed as failure:
                if not failure.maybe_busy:
                    # It may be restarting, with other limits.
                    self._reader = type(self._reader)(self._prober)
                raise
            self._reader = None
        return await self._search(now, idle) if now >= self._search_at else None

    async def _search(self, now: float, idle: bool) -> EngineStats | None:
        in_doubt = self._has_reported
        for kind in READERS:
            reader = kind(self._prober)
            try:
                if stats := await reader.read(now, idle):
                    self._reader, self._has_reported, self._pause_s = reader, True, MIN_PAUSE_S
                    return stats
            except ProbeFailed as failure:
                in_doubt = True
                if failure.no_response:
                    break
        self._search_at = self._clock() + (self._pause_s if in_doubt else MAX_PAUSE_S)
        self._pause_s = min(2 * self._pause_s, MAX_PAUSE_S)
        return None
