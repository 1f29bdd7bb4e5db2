"""Decode and prefill throughput of the engines themselves, with no HTTP."""

import json
import os
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import chain
from statistics import median

from benchmarks.engine.options import WEIGHTS, Options
from benchmarks.engine.trials import (
    DECODE_PROMPT_TOKENS,
    DECODED_TOKENS,
    PREFILL_TOKENS,
    alternate,
    median_ratio,
    memory_mib,
    runner,
)
from benchmarks.report import Row, Table, at_least

KINDS = {"fleetops": "Engine", "its matrix products alone": "Products", "transformers": "Transformers"}
TRIALS: dict[str, tuple[str | int, ...]] = {
    **{f"batch {batch}": ("decode", batch) for batch in (1, 8, 32)},
    "prefill": ("prefill",),
}
# Each setting is the faster one at some sizes. Ratios use whichever is faster.
FLASH_ATTENTION = ("on", "off")


class LlamaCpp:
    def __init__(self, options: Options, weights: str, flash_attention: str) -> None:
        self.peak_mib = 0.0
        program = options.llama("llama-batched-bench", weights)
        self._command = ["taskset", "--cpu-list", str(options.cores[0]), *program, "-fa", flash_attention]

    def ask(self, trial: str, batch: int = 1) -> float:
        read, written = (DECODE_PROMPT_TOKENS, DECODED_TOKENS) if trial == "decode" else (PREFILL_TOKENS, 1)
        sizes = {"-npp": read, "-ntg": written, "-npl": batch, "-c": 2 * (read + written) * batch}
        command = [*self._command, "--output-format", "jsonl", *map(str, chain(*sizes.items()))]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout
            result = json.loads(next(line for line in process.stdout.readlines() if line.startswith(b"{")))
            self.peak_mib = max(self.peak_mib, os.wait4(process.pid, 0)[2].ru_maxrss / 1024)
        return float(result["speed_tg" if trial == "decode" else "speed_pp"])


def on_a_core(options: Options) -> Table:
    llamas = {
        f"llama.cpp {weights}, flash attention {flash}": LlamaCpp(options, weights, flash)
        for weights in WEIGHTS
        for flash in FLASH_ATTENTION
    }
    with ExitStack() as stack:
        ours = {
            name: stack.enter_context(runner(kind, options.model, options.cores[0]))
            for name, kind in KINDS.items()
        }
        for each in ours.values():
            each.ask("decode", 1)
        asks: dict[str, Callable[..., float]] = {name: each.ask for name, each in llamas.items()}
        asks = {name: each.ask for name, each in ours.items()} | asks
        rates = {}
        for label, trial in TRIALS.items():
            entered = [name for name in asks if label != "prefill" or KINDS.get(name) != "Products"]
            rates[label] = alternate({name: partial(asks[name], *trial) for name in entered}, options.rounds)
        peaks = {name: memory_mib(each.pid) for name, each in ours.items()}
    peaks |= {name: each.peak_mib for name, each in llamas.items()}

    def speedup(label: str, peer: str) -> float:
        peers = [each for name, each in rates[label].items() if peer in name]
        return min(median_ratio(rates[label]["fleetops"], each) for each in peers)

    rows: list[Row] = [
        {"tokens a second": name}
        | {label: median(each[name]) if name in each else None for label, each in rates.items()}
        | {"peak MiB": peak}
        for name, peak in peaks.items()
    ]
    small = ("batch 1", "batch 8")
    ratios = [at_least(f"{each}, over transformers", speedup(each, "transformers"), 2.5) for each in small]
    ratios += [at_least(f"{each}, over llama.cpp f16", speedup(each, "f16"), 1) for each in TRIALS]
    ratios.append(at_least("batch 8, over its matrix products", speedup("batch 8", "products"), 0.65))
    quantized = ", ".join(f"{label} {speedup(label, 'q8_0'):.2f}" for label in TRIALS)
    title = f"One core. Medians of {options.rounds} rounds; a ratio is the median of each round's."
    return Table(title, rows, ratios, [f"Over q8_0: {quantized}."])


def on_a_gpu(options: Options) -> Table:
    import torch

    if not torch.cuda.is_available():
        raise SystemExit("The gpu benchmark needs a CUDA device, and torch finds none.")
    with runner("Engine", options.model, None) as ours, runner("Transformers", options.model, None) as theirs:
        trials = {
            "fleetops": partial(ours.ask, "decode", 32),
            "transformers": partial(theirs.ask, "decode", 32),
        }
        alternate(trials, 1)
        rates = alternate(trials, options.rounds)
    return Table(
        f"Decoding at batch 32 on {torch.cuda.get_device_name()}. Medians of {options.rounds} rounds.",
        [{"engine": name, "tokens a second": median(each)} for name, each in rates.items()],
        [at_least("over transformers", median_ratio(*rates.values()), 3)],
    )
