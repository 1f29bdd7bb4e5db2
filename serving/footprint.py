"""What a model will need of a device, told from its files without loading it."""

import json
import math
from pathlib import Path

from safetensors import safe_open

from serving.weights import weight_files

# Of each slot, however long the model's context.
TOKENS_PLANNED = 8192


def weight_bytes(folder: Path) -> int:
    """In 16 bits."""
    parameters = 0
    for path in weight_files(folder):
        with safe_open(path, "numpy") as file:
            parameters += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return 2 * parameters


def slot_bytes(folder: Path) -> int:
    """The KV cache of one request, in 16 bits; 0 if the config does not tell."""
    config = json.loads((folder / "config.json").read_bytes())

    def stated(*names: str) -> int:
        found = ((config.get("text_config") or config).get(name) for name in names)
        return next((each for each in found if isinstance(each, int) and each > 0), 0)

    heads = stated("num_attention_heads", "n_head") or 1
    size = stated("head_dim") or stated("hidden_size", "n_embd") // heads
    tokens = min(stated("max_position_embeddings", "n_positions") or TOKENS_PLANNED, TOKENS_PLANNED)
    return (
        4 * stated("num_hidden_layers", "n_layer") * (stated("num_key_value_heads") or heads) * size * tokens
    )
