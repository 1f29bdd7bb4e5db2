"""Estimates the memory that a model needs, from its files and without loading it."""

import json
import math
from pathlib import Path

from safetensors import safe_open

from serving.weights import weight_files

# A slot is assumed to need at most this many tokens of KV cache, however long the model's context.
MAX_SLOT_TOKENS = 8192


def weight_bytes(folder: Path) -> int:
    """The size of the weights, in 16 bits."""
    parameters = 0
    for path in weight_files(folder):
        with safe_open(path, "numpy") as file:
            parameters += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return 2 * parameters


def slot_bytes(folder: Path) -> int:
    """The KV cache of one request, in 16 bits; 0 if the config does not give its shape."""
    config = json.loads((folder / "config.json").read_bytes())

    def first_of(*names: str) -> int:
        found = ((config.get("text_config") or config).get(name) for name in names)
        return next((each for each in found if isinstance(each, int) and each > 0), 0)

    heads = first_of("num_attention_heads", "n_head") or 1
    size = first_of("head_dim") or first_of("hidden_size", "n_embd") // heads
    tokens = min(first_of("max_position_embeddings", "n_positions") or MAX_SLOT_TOKENS, MAX_SLOT_TOKENS)
    layers, kv_heads = first_of("num_hidden_layers", "n_layer"), first_of("num_key_value_heads") or heads
    return 4 * layers * kv_heads * size * tokens
