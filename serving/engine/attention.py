"""Attention for requests laid end to end in one row, each with a cache of its own.

transformers lets a model's attention be replaced. So the rest of any model runs once for the whole batch,
with no padding, and only this part goes request by request.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from serving.weights import ModelError

IMPLEMENTATION = "fleetops_packed"
GROWTH_TOKENS = 128


class KVCache:
    """One request's keys and values, by layer."""

    def __init__(self) -> None:
        self._keys: dict[torch.nn.Module, Tensor] = {}
        self._values: dict[torch.nn.Module, Tensor] = {}

    def extend(self, layer: torch.nn.Module, start: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        return _write(self._keys, layer, start, key), _write(self._values, layer, start, value)


@dataclass(frozen=True)
class Segment:
    cache: KVCache
    start: int
    length: int


def packed_attention(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: list[Segment],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, size) and returns (1, tokens, heads, size), as transformers expects."""
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise ModelError("The built-in engine cannot run this model's attention. Front a server with --url.")
    lengths = [segment.length for segment in segments]
    outputs = []
    for segment, *parts in zip(
        segments, *(t.split(lengths, dim=2) for t in (query, key, value)), strict=True
    ):
        own_query, own_key, own_value = parts
        keys, values = segment.cache.extend(layer, segment.start, own_key, own_value)
        mask = _visible(segment, sliding_window, query.device)
        outputs.append(
            scaled_dot_product_attention(own_query, keys, values, mask, scale=scaling, enable_gqa=True)
        )
    return torch.cat(outputs, dim=2).transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, packed_attention)


def _visible(segment: Segment, window: int | None, device: torch.device) -> Tensor | None:
    end = segment.start + segment.length
    if segment.length == 1 and (window is None or end <= window):
        return None
    positions = torch.arange(end, device=device)
    distance = positions[segment.start :, None] - positions
    return (distance >= 0) & (distance < (window or end))


def _write(store: dict[torch.nn.Module, Tensor], layer: torch.nn.Module, start: int, new: Tensor) -> Tensor:
    end = start + new.shape[2]
    buffer = store.get(layer)
    if buffer is None or buffer.shape[2] < end:
        grown = new.new_empty(1, new.shape[1], end + GROWTH_TOKENS, new.shape[3])
        if buffer is not None:
            grown[:, :, :start] = buffer[:, :, :start]
        buffer = store[layer] = grown
    buffer[:, :, start:end] = new
    return buffer[:, :, :end]
