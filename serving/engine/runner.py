"""The model on its device, and one step of it."""

from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from serving.engine.attention import IMPLEMENTATION, KVCache, Segment
from serving.engine.sampling import Sampler
from serving.engine.scheduler import Generation, Span
from serving.weights import ModelError, weight_files

SPARE_BYTES = 2**29
ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def choose_device(ordinal: int) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", ordinal % torch.cuda.device_count())
    return torch.device("cpu")


class Runner:
    def __init__(self, folder: Path, device: torch.device) -> None:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        _check_architecture(config)
        if device.type == "cpu":
            _check_memory(folder, config)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            # Half precision is slow on most CPUs.
            dtype=torch.float32 if device.type == "cpu" else "auto",
            attn_implementation=IMPLEMENTATION,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        model, loading = loaded
        if missing := loading["missing_keys"]:
            raise ModelError(f"The weights lack {min(missing)}. Give a whole causal language model.")
        self.device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        self.context_length: int = config.get_text_config().max_position_embeddings
        end_tokens = model.generation_config.eos_token_id
        self.end_tokens: set[int | None] = set(end_tokens if isinstance(end_tokens, list) else [end_tokens])
        self._device = device
        self._model = model.to(device).eval()
        self._kept: dict[Generation, tuple[KVCache, Sampler]] = {}

    @torch.inference_mode()
    def step(self, spans: list[Span]) -> list[tuple[Generation, int]]:
        """Compute the spans in one pass, and choose a token for each that reaches its generation's end."""
        # A client can leave between scheduling and here, so what is scheduled is kept for this step.
        scheduled = {span.generation for span in spans}
        for generation in [kept for kept in self._kept if kept.over and kept not in scheduled]:
            del self._kept[generation]
        if not spans:
            return []
        tokens: list[int] = []
        positions: list[int] = []
        segments = []
        last_positions: dict[Generation, int] = {}
        for span in spans:
            generation = span.generation
            if span.start == 0:
                self._kept[generation] = (KVCache(), Sampler(generation.request))
            tokens += generation.tokens[span.start : span.end]
            positions += range(span.start, span.end)
            segments.append(Segment(self._kept[generation][0], span.start, span.end - span.start))
            if span.yields_token:
                last_positions[generation] = len(tokens) - 1
        logits = self._model(
            input_ids=torch.tensor([tokens], device=self._device),
            position_ids=torch.tensor([positions], device=self._device),
            logits_to_keep=torch.tensor(list(last_positions.values()), dtype=torch.long, device=self._device),
            use_cache=False,
            segments=segments,
        ).logits[0]
        return [
            (generation, self._kept[generation][1].choose(row, generation.new_tokens))
            for generation, row in zip(last_positions, logits.float().cpu(), strict=True)
        ]


def _check_architecture(config: Any) -> None:
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    layers = set(getattr(config.get_text_config(), "layer_types", None) or ())
    if model_class is None or not model_class.is_backend_compatible() or layers - ATTENTION_LAYERS:
        raise ModelError(
            f"The built-in engine cannot run {config.model_type} models. Front a server with --url."
        )


def _check_memory(folder: Path, config: Any) -> None:
    stored_bytes = sum(file.stat().st_size for file in weight_files(folder))
    needed = stored_bytes * torch.float32.itemsize / (config.dtype or torch.float32).itemsize + SPARE_BYTES
    if needed > (free := psutil.virtual_memory().available):
        raise ModelError(
            f"A replica needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB is free. "
            "Decide on fewer replicas, or choose a smaller model."
        )
