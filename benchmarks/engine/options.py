"""The engine benchmarks' options and default models."""

import os
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WEIGHTS = ("f16", "q8_0")


@dataclass(frozen=True)
class Options:
    model: Path
    llama_cpp: Path | None
    rounds: int
    requests: int

    @property
    def cores(self) -> list[int]:
        return sorted(os.sched_getaffinity(0))[:2]

    def llama(self, program: str, weights: str) -> list[str]:
        assert self.llama_cpp
        model = self.llama_cpp / f"{weights}.gguf"
        return [str(self.llama_cpp / "bin" / program), "-m", str(model), "-t", "1"]
