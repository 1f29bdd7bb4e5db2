"""Which tokens of which requests the next step computes."""

from collections import deque
from collections.abc import Sequence
from itertools import islice

from serving.api.errors import ApiError
from serving.engine.generate.blocks import BLOCK_TOKENS, BlockPool, blocks_for
from serving.engine.generate.generation import Generation, Span

# With no stream to hold up, a step reads this many times more of a prompt.
PREFILL_ONLY_CHUNKS = 4
# A chunk's time and memory grow with all that comes before it, so from here on chunks get smaller.
LONG_CONTEXT_TOKENS = 16384
# A request this short, such as the keeper's probe, may pass one that waits for memory.
SHORT_TOKENS = 128


class Scheduler:
    """Requests join and leave the batch at every step. The oldest always moves on."""

    def __init__(self, pool: BlockPool, chunk_tokens: int) -> None:
        self.waiting: deque[Generation] = deque()
        self.running: list[Generation] = []
        self._pool = pool
        self._chunk_tokens = chunk_tokens
        self._overtaker: Generation | None = None

    def next_step(self) -> list[Span]:
        """Single tokens come first, the longest sequence leading; then parts of prompts."""
        for generation in [each for each in self.running if each.finished]:
            self._stop(generation)
        self._preempt()
        self._admit()
        decoding = [each for each in self.running if _uncomputed(each) == 1]
        prefilling = [each for each in self.running if _uncomputed(each) > 1]
        spans = [Span(each, each.computed, each.computed + 1) for each in decoding]
        budget = self._chunk_tokens * (1 if decoding else PREFILL_ONLY_CHUNKS)
        furthest = max((each.computed for each in prefilling), default=0)
        spans += _split_prefill(
            prefilling, max(2, min(budget, self._chunk_tokens * LONG_CONTEXT_TOKENS // (furthest + 1)))
        )
        return sorted(spans, key=lambda span: (span.length > 1, -span.end))

    def finish(self, spans: Sequence[Span]) -> None:
        for generation, start, end in spans:
            generation.computed = end
            self._pool.cache_full_blocks(generation.blocks, generation.tokens, start, end)

    def _preempt(self) -> None:
        """The youngest gives way, and later computes again whatever the prefix cache has not kept."""
        while self.running and sum(map(_blocks_missing, self.running)) > self._pool.available:
            self._stop(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
        for generation in self.running:
            self._allocate(generation)

    def _admit(self) -> None:
        while self.waiting:
            first = self.waiting[0]
            if not first.finished and not self._start(first):
                if _blocks_missing(first) <= self._pool.budget:
                    break
                first.fail(ApiError(503, "The replica has no memory for this request.", code="out_of_memory"))
            self.waiting.popleft()
        # One at a time, so that they cannot starve the request that they pass.
        if self.waiting and self._overtaker not in self.running:
            short = (
                each
                for each in islice(self.waiting, 1, None)
                if each.prompt_length + each.max_new_tokens <= SHORT_TOKENS
            )
            self._overtaker = next((each for each in short if not each.finished), None)
            if self._overtaker and self._start(self._overtaker, spare=False):
                self.waiting.remove(self._overtaker)

    def _start(self, generation: Generation, *, spare: bool = True) -> bool:
        found = self._pool.find_prefix(generation.tokens)
        needed = _blocks_missing(generation) - sum(block.ref_count > 0 for block in found)
        # A block for each to grow into, or the newcomer would soon be put out again.
        if needed + spare * len(self.running) > self._pool.available:
            return False
        self._pool.retain(found)
        generation.blocks, generation.computed = found, len(found) * BLOCK_TOKENS
        if not generation.output_length:
            generation.cached_tokens = generation.computed
        self._allocate(generation)
        self.running.append(generation)
        return True

    def _allocate(self, generation: Generation) -> None:
        generation.blocks += [self._pool.allocate() for _ in range(_blocks_missing(generation))]

    def _stop(self, generation: Generation) -> None:
        self.running.remove(generation)
        self._pool.release(generation.blocks)
        generation.blocks, generation.computed, generation.private_cache = [], 0, None


def _split_prefill(prefilling: list[Generation], budget: int) -> list[Span]:
    """The oldest prompt is sure of half. Then the shortest go first, since their answers begin soonest."""
    counts = dict.fromkeys(prefilling, 0)
    turns = [(each, -(-budget // 2)) for each in prefilling[:1]]
    for generation, limit in turns + [(each, budget) for each in sorted(prefilling, key=_uncomputed)]:
        more = min(_uncomputed(generation) - counts[generation], limit, budget)
        counts[generation] += more
        budget -= more
    return [Span(each, each.computed, each.computed + count) for each, count in counts.items() if count]


def _uncomputed(generation: Generation) -> int:
    return len(generation.tokens) - generation.computed


def _blocks_missing(generation: Generation) -> int:
    return blocks_for(len(generation.tokens)) - len(generation.blocks)
