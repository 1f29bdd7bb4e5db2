"""Computes when a paced replica's tokens are due."""

import asyncio
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

from benchmarks.router.clock import sleep_until


@dataclass(frozen=True)
class Pace:
    slots: int
    tokens_per_chunk: int
    prompt_token_s: float = 1 / 8000
    output_token_s: float = 0.030
    # The size of its prefix cache.
    cache_tokens: int = 0

    def work_s(self, prompt_tokens: int, output_tokens: int) -> float:
        """Returns how long a request uses a slot. Prefill produces the first token."""
        return prompt_tokens * self.prompt_token_s + (output_tokens - 1) * self.output_token_s

    def scaled(self, times: float) -> "Pace":
        return replace(
            self, prompt_token_s=self.prompt_token_s * times, output_token_s=self.output_token_s * times
        )


class Pacer:
    def __init__(self, pace: Pace) -> None:
        self.slots = asyncio.Semaphore(pace.slots)
        self.slowdown = 1.0
        self.hung = False
        self._pace = pace
        self._reader_free_at = 0.0

    async def chunks(self, prompt_tokens: int, output_tokens: int) -> AsyncIterator[range]:
        """Yields each chunk's tokens when they are due. Due times are absolute, so delays do not add up."""
        # Prompts are read one at a time.
        reading_s = prompt_tokens * self._pace.prompt_token_s * self.slowdown
        due = self._reader_free_at = max(time.monotonic(), self._reader_free_at) + reading_s
        tokens = range(1)
        while tokens:
            await sleep_until(due)
            if self.hung:
                # It hangs even after the replica recovers, so that a router cannot succeed by waiting.
                await asyncio.Event().wait()
            yield tokens
            tokens = range(tokens.stop, min(tokens.stop + self._pace.tokens_per_chunk, output_tokens))
            due += len(tokens) * self._pace.output_token_s * self.slowdown
