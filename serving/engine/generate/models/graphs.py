"""CUDA graphs: a decode step is replayed as one launch, in place of hundreds."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from serving.engine.generate.blocks import blocks_for
from serving.engine.generate.generation import Span
from serving.engine.generate.models.attention import Attention
from serving.engine.generate.models.batch import GROUP_BLOCKS, Batch, batch_of, block_numbers
from serving.engine.generate.models.kv_cache import KvCache

logger = logging.getLogger(__name__)

MIN_WIDTH = 8


class Graphs:
    """Keeps a graph for each power of two of sequences and of blocks, recorded when it is first needed."""

    def __init__(self, model: Callable[[Batch], Tensor], cache: KvCache) -> None:
        self._model, self._cache = model, cache
        self._memory = torch.cuda.graph_pool_handle()
        self.recorded: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None] = {}

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        rows = padded_rows(spans)
        if rows is not None and rows.shape not in self.recorded:
            self.recorded[rows.shape] = None
            try:
                self._record(rows.to(self._cache.device))
            except RuntimeError as error:
                logger.warning("Steps of shape %s go without a graph: %s", list(rows.shape), error)
        if rows is None or (recorded := self.recorded[rows.shape]) is None:
            return self._model(batch_of(spans, self._cache))
        graph, inputs, logits = recorded
        inputs.copy_(rows)
        graph.replay()
        return logits[: len(spans)].clone()

    def _record(self, inputs: Tensor) -> None:
        # A warm-up run chooses kernels and allocates workspaces. It writes the same KV as the replay will.
        self._model(batch_of_rows(inputs, self._cache))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._memory):
            logits = self._model(batch_of_rows(inputs, self._cache))
        self.recorded[inputs.shape] = graph, inputs, logits


def padded_rows(spans: Sequence[Span]) -> Tensor | None:
    """A graph's input: rows of a token, its position and its blocks. Padding rows repeat the first."""
    count = _power_of_two(len(spans))
    width = _power_of_two(max(MIN_WIDTH, *(blocks_for(span.end) for span in spans)))
    if count * width > GROUP_BLOCKS or not all(span.length == 1 and span.needs_logits for span in spans):
        return None
    rows = [[span.generation.tokens[span.start], span.start, *block_numbers(span, width)] for span in spans]
    return torch.tensor(rows + rows[:1] * (count - len(rows)))


def batch_of_rows(rows: Tensor, cache: KvCache) -> Batch:
    attention = Attention(cache, rows[:, 2:], rows[:, 1:2])
    return Batch(cache, rows[:, 0], [attention], torch.arange(len(rows), device=rows.device))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
