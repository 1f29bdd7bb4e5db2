"""The block manager of the paged KV cache: reference counts, and the prefix cache."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

BLOCK_TOKENS = 32
# Cached blocks that no request is using may take this share of the limit.
IDLE_SHARE = 0.25

# A cached block's key: the block before it or else the request's salt, and its own tokens. It is not a hash,
# so keys cannot collide.
Prefix = tuple["Block | str", tuple[int, ...]]


class BlockStorage(Protocol):
    def allocate(self, number: int) -> None: ...

    def free(self, number: int) -> None: ...


@dataclass(eq=False, slots=True)
class Block:
    number: int
    ref_count: int = 1
    prefix: Prefix | None = None


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


class BlockPool:
    """With no `storage`, the model keeps a private cache for each request, and blocks are only counted."""

    def __init__(self, limit: int, storage: BlockStorage | None) -> None:
        # In blocks. The limit is under the budget while the host is short of memory.
        self.limit = self.budget = limit
        self.in_use = 0
        self._storage = storage
        self._by_prefix: dict[Prefix, Block] = {}
        # Cached blocks that no request is using, least recently used first.
        self._idle: dict[Block, None] = {}
        self._free_numbers: list[int] = []

    @property
    def available(self) -> int:
        return self.limit - self.in_use

    @property
    def resident(self) -> int:
        return self.in_use + len(self._idle)

    def set_limit(self, limit: int, budget: int) -> None:
        self.limit, self.budget = limit, budget
        self._evict()

    def find_prefix(self, tokens: Sequence[int], salt: str) -> list[Block]:
        """The longest cached prefix. It never covers the last token, whose logits are needed."""
        found: list[Block] = []
        while len(found) < (len(tokens) - 1) // BLOCK_TOKENS:
            if (block := self._by_prefix.get(_prefix(found, len(found), tokens, salt))) is None:
                break
            found.append(block)
        return found

    def retain(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            if not block.ref_count:
                del self._idle[block]
                self.in_use += 1
            block.ref_count += 1

    def allocate(self) -> Block:
        self.in_use += 1
        self._evict()
        number = heapq.heappop(self._free_numbers) if self._free_numbers else self.resident - 1
        if self._storage:
            self._storage.allocate(number)
        return Block(number)

    def cache_full_blocks(
        self, blocks: list[Block], tokens: Sequence[int], salt: str, start: int, end: int
    ) -> None:
        """Adds to the prefix cache the blocks that computing from `start` to `end` has filled."""
        for index in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS) if self._storage else ():
            prefix, own = _prefix(blocks, index, tokens, salt), blocks[index]
            blocks[index] = self._by_prefix.setdefault(prefix, own)
            if blocks[index] is own:
                own.prefix = prefix
            else:
                self.retain([blocks[index]])
                self.release([own])

    def release(self, blocks: Sequence[Block]) -> None:
        # From the end, so that a block is evicted before the blocks of its prefix.
        for block in reversed(blocks):
            block.ref_count -= 1
            if not block.ref_count:
                self.in_use -= 1
                if block.prefix:
                    self._idle[block] = None
                else:
                    self._free(block)
        self._evict()

    def _evict(self) -> None:
        while len(self._idle) > max(0, min(self.available, self.limit * IDLE_SHARE)):
            del self._idle[block := next(iter(self._idle))]
            assert block.prefix
            del self._by_prefix[block.prefix]
            self._free(block)

    def _free(self, block: Block) -> None:
        heapq.heappush(self._free_numbers, block.number)
        if self._storage:
            self._storage.free(block.number)


def _prefix(blocks: Sequence[Block], index: int, tokens: Sequence[int], salt: str) -> Prefix:
    start = index * BLOCK_TOKENS
    return blocks[index - 1] if index else salt, tuple(tokens[start : start + BLOCK_TOKENS])
