"""A paced replica's prefix cache, which holds whole blocks and evicts the least recently used."""

from collections import OrderedDict
from itertools import accumulate, takewhile

from benchmarks.router.upstreams.text import CHARACTERS_PER_TOKEN, tokens_in

BLOCK_TOKENS = 64
BLOCK_CHARACTERS = BLOCK_TOKENS * CHARACTERS_PER_TOKEN


class PrefixCache:
    def __init__(self, capacity_tokens: int) -> None:
        # Totals over all the prompts that were read.
        self.prompt_tokens = self.cached_tokens = 0
        # In blocks.
        self.capacity = capacity_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def read(self, prompt: str) -> int:
        """Returns how many of the prompt's tokens were cached, and caches them all."""
        cached_tokens = self.add(prompt)
        self.prompt_tokens += tokens_in(prompt)
        self.cached_tokens += cached_tokens
        return cached_tokens

    def add(self, text: str) -> int:
        """Caches a text, and returns how many of its first tokens were cached already."""
        if not self.capacity:
            return 0
        ends = range(BLOCK_CHARACTERS, len(text) + 1, BLOCK_CHARACTERS)
        texts = (text[end - BLOCK_CHARACTERS : end] for end in ends)
        _, *blocks = accumulate(texts, lambda before, block: hash((before, block)), initial=0)
        found = len(list(takewhile(self._blocks.__contains__, blocks)))
        # From the end, so that a block is evicted before the blocks of its prefix.
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > self.capacity:
            self._blocks.popitem(last=False)
        return found * BLOCK_TOKENS
