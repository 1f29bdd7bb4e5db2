"""A step's batch: all requests' new tokens, concatenated. Only attention needs to know whose they are."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from serving.engine.generate.blocks import BLOCK_TOKENS, blocks_for
from serving.engine.generate.generation import Span
from serving.engine.generate.models.attention import Attention, FirstChunkAttention, RowAttention
from serving.engine.generate.models.kv_cache import KvCache

# Sequences share an attention call until they need this many blocks of padding. Then a new call is cheaper.
PADDING_BLOCKS = {"cpu": 12, "cuda": 1024}
# Bounds the copy that attention makes.
GROUP_BLOCKS = 4096


class Batch:
    def __init__(self, cache: KvCache, tokens: Tensor, groups: list[Attention], sampled: Tensor) -> None:
        self.tokens = tokens
        # The rows whose logits are wanted.
        self.sampled = sampled
        self.positions = torch.cat([group.positions.flatten() for group in groups])
        blocks = [each.table.gather(1, each.positions // BLOCK_TOKENS).flatten() for each in groups]
        starts = torch.cat(blocks)[:, None, None] * cache.block_size
        self._offsets = cache.offsets[self.positions % BLOCK_TOKENS] + starts
        self._cache, self._groups = cache, groups
        self._rows = [group.positions.numel() for group in groups]

    def attend(self, layer: int, query: Tensor, new_kv: Tensor, scale: float, window: int | None) -> Tensor:
        """Caches `new_kv`, and attends. It has each token's keys and then its values: (token, head, size)."""
        self._cache.layers[layer].put_(self._offsets, new_kv)
        if len(self._groups) == 1:
            return self._groups[0](layer, query, new_kv, scale, window)
        parts = zip(
            self._groups, query.split_with_sizes(self._rows), new_kv.split_with_sizes(self._rows), strict=True
        )
        return torch.cat([group(layer, queries, kv, scale, window) for group, queries, kv in parts])


def batch_of(spans: Sequence[Span], cache: KvCache) -> Batch:
    def tensor(numbers: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=cache.device)

    groups = []
    for group in _grouped(spans, PADDING_BLOCKS[cache.device.type]):
        first = group[0]
        table = tensor([block_numbers(span, blocks_for(first.end)) for span in group])
        positions = tensor([list(range(span.start, span.end)) for span in group])
        if first.length == 1:
            kind = RowAttention if cache.by_rows else Attention
        else:
            kind = Attention if first.start else FirstChunkAttention
        groups.append(kind(cache, table, positions))
    tokens = [token for generation, start, end in spans for token in generation.tokens[start:end]]
    ends = accumulate(span.length for span in spans)
    sampled = [end - 1 for span, end in zip(spans, ends, strict=True) if span.needs_logits]
    return Batch(cache, tensor(tokens), groups, tensor(sampled))


def block_numbers(span: Span, width: int) -> list[int]:
    """A span's block table. It is padded with its own first block, never with another request's."""
    numbers = [block.number for block in span.generation.blocks[:width]]
    return numbers + numbers[:1] * (width - len(numbers))


def _grouped(spans: Sequence[Span], max_padding: int) -> Iterator[list[Span]]:
    group, padding = [spans[0]], 0
    for span in spans[1:]:
        width = blocks_for(group[0].end)
        padding += width - blocks_for(span.end)
        alike = span.length == group[0].length == 1 and span.end <= group[0].end
        if not alike or padding > max_padding or len(group) * width >= GROUP_BLOCKS:
            yield group
            group, padding = [], 0
        group.append(span)
    yield group
