"""The general path: transformers' own model, with its attention replaced by the engine's."""

from typing import Any

import torch
import transformers
from torch import Tensor

from serving.engine.generate.models.batch import Batch
from serving.engine.generate.models.kv_cache import CacheShape

IMPLEMENTATION = "fleetops"
PLAIN_LAYERS = {"full_attention", "sliding_attention"}
UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias", "alibi")


class UnsupportedModel(Exception):
    """The model cannot use this execution path."""


class GeneralModel:
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        layer_types = set(getattr(config, "layer_types", None) or ())
        if not model.is_backend_compatible() or layer_types - PLAIN_LAYERS:
            raise UnsupportedModel
        self._model = model
        # Not on import: it takes seconds to load, and the tuned path does not need it.
        transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
        model.set_attn_implementation(IMPLEMENTATION)

        seen = []

        def record(query: Tensor, new_kv: Tensor, scale: float, window: int | None) -> Tensor:
            seen.append(((query.shape[1], new_kv.shape[1] // 2, query.shape[2]), window))
            return query

        first = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        model(input_ids=first, use_cache=False, attend=record)
        shapes, windows = map(set, zip(*seen, strict=True))
        # Some models apply their sliding window only through a mask, which this attention is not given.
        slides = (
            "sliding_attention" in layer_types if layer_types else getattr(config, "sliding_window", None)
        )
        if len(shapes) != 1 or (slides and not any(windows)):
            raise UnsupportedModel
        self.shape = CacheShape(len(seen), *seen[0][0])

    def __call__(self, batch: Batch) -> Tensor:
        layers = iter(range(self.shape.layers))
        logits: Tensor = self._model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.sampled,
            use_cache=False,
            attend=lambda *parts: batch.attend(next(layers), *parts),
        ).logits
        return logits[0]


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Takes (1, head, token, size) and gives (1, token, head, size), as transformers expects."""
    if attention_mask is not None or any(options.get(name) is not None for name in UNSUPPORTED_OPTIONS):
        raise UnsupportedModel
    rows, new_kv = query[0].transpose(0, 1), torch.cat([key[0], value[0]]).transpose(0, 1)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    attended = options["attend"](rows.contiguous(), new_kv.contiguous(), scale, options.get("sliding_window"))
    return attended.reshape(1, *rows.shape), None
