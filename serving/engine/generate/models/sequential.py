"""The sequential path, a last resort: transformers' own model and cache, one request after another."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from serving.engine.generate.generation import Span
from serving.engine.generate.models.general import UnsupportedModel

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class SequentialModel:
    """`stepwise` is for recurrent layers that take several tokens at once only from an empty state."""

    def __init__(self, model: Any, *, caches: bool, stepwise: bool) -> None:
        self._model, self._stepwise = model, stepwise
        accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if caches and name in accepted), None)
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        if caches and not self._cache_name:
            raise UnsupportedModel

    def __call__(self, spans: Sequence[Span]) -> Tensor:
        # With no cache, computing an earlier chunk of a prompt would be wasted.
        computed = [span for span in spans if span.needs_logits or self._cache_name]
        rows, yields = list(map(self._last_logits, computed)), [span.needs_logits for span in computed]
        return torch.stack(rows)[yields] if rows else torch.empty(0)

    def _last_logits(self, span: Span) -> Tensor:
        generation = span.generation
        if not self._cache_name:
            return self._forward(generation.tokens[: span.end], use_cache=False)[0]
        start, cache = generation.private_cache or (0, None)
        # A retried step would find the cache too far ahead, or half written, and so must rebuild it.
        generation.private_cache = None
        if start != span.start:
            start, cache = 0, None
        stride = 1 if start and self._stepwise else span.end - start
        for at in range(start, span.end, stride):
            tokens = generation.tokens[at : at + stride]
            logits, output = self._forward(tokens, use_cache=True, **{self._cache_name: cache})
            cache = output[self._cache_name]
        generation.private_cache = span.end, cache
        return logits

    def _forward(self, tokens: list[int], **options: Any) -> tuple[Tensor, Any]:
        ids = torch.tensor([tokens], device=self._model.device)
        output = self._model(input_ids=ids, **self._options, **options)
        return output.logits[0, -1], output
