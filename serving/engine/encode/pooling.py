"""Pools a text's hidden states into one embedding, as a sentence-transformers folder specifies."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import linear, normalize

from serving.weights import ModelError

USE_EXTERNAL = "Run the model in an external server, and use --url."
OLD_NAMES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Each takes states as (text, token, size), and a mask as (text, token, 1) that is 0 for padding.
MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    "mean": lambda states, mask: _average(states, mask),
    "mean_sqrt_len_tokens": lambda states, mask: _average(states, mask) * mask.sum(1).sqrt(),
    "weightedmean": lambda states, mask: _average(states, mask.cumsum(1) * mask),
    "lasttoken": lambda states, mask: _average(states, mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))),
}


class Pooling:
    """A folder that specifies nothing gets the defaults of sentence-transformers."""

    def __init__(self, folder: Path, device: torch.device, *, is_causal: bool) -> None:
        self.modes = ["lasttoken" if is_causal else "mean"]
        self.normalizes = False
        self._modules: list[Callable[[Tensor], Tensor]] = []
        config = read_json(folder / "config_sentence_transformers.json")
        self.prompt: str = (config.get("prompts") or {}).get(config.get("default_prompt_name"), "")
        for module in read_json(folder / "modules.json"):
            if not (isinstance(module, dict) and {"type", "path"} <= module.keys()):
                raise ModelError("Each module in modules.json needs a type and a path. Copy the file again.")
            kind, path = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Pooling":
                self._read_modes(path / "config.json")
            elif kind == "Dense":
                self._modules.append(_dense(path, device))
            elif kind == "Normalize":
                self.normalizes = True
                self._modules.append(normalize)
            elif kind != "Transformer":
                raise ModelError(f"The built-in engine has no {kind} module. {USE_EXTERNAL}")

    def __call__(self, states: Tensor, mask: Tensor) -> Tensor:
        vectors = torch.cat([MODES[mode](states.float(), mask[..., None].float()) for mode in self.modes], 1)
        for module in self._modules:
            vectors = module(vectors)
        return vectors

    def _read_modes(self, file: Path) -> None:
        if not (config := read_json(file)):
            raise ModelError(f"The model lacks {file.parent.name}/{file.name}, which modules.json names.")
        modes = config.get("pooling_mode") or [mode for name, mode in OLD_NAMES.items() if config.get(name)]
        self.modes = [modes] if isinstance(modes, str) else modes or ["mean"]
        if set(self.modes) - MODES.keys() or (self.prompt and not config.get("include_prompt", True)):
            raise ModelError(f"The built-in engine lacks the pooling in {file.parent.name}. {USE_EXTERNAL}")


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise ModelError(f"Cannot read {file.name} ({error}). Save it as UTF-8 JSON.") from None


def _average(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1)


def _dense(folder: Path, device: torch.device) -> Callable[[Tensor], Tensor]:
    config, file = read_json(folder / "config.json"), folder / "model.safetensors"
    name = config.get("activation_function", "Tanh").rpartition(".")[2]
    if not file.exists() or not hasattr(torch.nn, name) or config.get("use_residual"):
        needs = "safetensors weights, an activation from torch.nn and no residual"
        raise ModelError(f"The built-in engine needs {folder.name} to have {needs}. {USE_EXTERNAL}")
    weights = {key: each.to(device, torch.float32) for key, each in load_file(file).items()}
    activation = getattr(torch.nn, name)()
    return lambda vectors: activation(linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
