"""Derives a ReplicaModel from the results that `vllm bench serve` saves."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.performance.replica_model import ReplicaModel, rising_curve, worthwhile_slots
from serving.protocol.messages import MAX_SLOTS

REPLICAS_IN_NAME = re.compile(r"(?<![a-z0-9.])([1-9]\d{0,2})[-_ ]?replicas?", re.IGNORECASE)
# A run with a lower mean concurrency counts as one request at a time.
SINGLE_REQUEST = 1.2
MIN_ASSUMED_SLOPE = 0.05
# The recommended slots are at most this multiple of the highest concurrency measured.
MAX_EXTRAPOLATION = 4


@dataclass(frozen=True)
class BenchmarkRun:
    """The means of one benchmark run, for one replica."""

    model_id: str
    requests_per_s: float
    prompt_tokens: float
    output_tokens: float
    ttft_s: float
    tpot_s: float
    # Unlike the mean, the median leaves out the pauses in which other prompts were prefilled.
    median_itl_s: float
    latency_s: float
    assumptions: tuple[str, ...]

    @property
    def concurrency(self) -> float:
        return self.requests_per_s * self.latency_s


def is_result(document: dict[str, Any]) -> bool:
    return "completed" in document or "request_throughput" in document


def parse_run(result: dict[str, Any], file_name: str, where: str) -> BenchmarkRun:
    def number(name: str, default: float | None = None) -> float:
        if result.get(name) is None:
            if default is None:
                raise Refusal(
                    f"{where} has no '{name}'. Run `vllm bench serve` with --save-result and "
                    "--percentile-metrics ttft,tpot,itl,e2el."
                )
            return default
        # --metadata saves its values as text.
        with suppress(ValueError, TypeError, OverflowError):
            if (value := float(result[name])) == 0 or 1e-9 < value < 1e15:
                return value
        raise Refusal(f"{where} has {result[name]!r:.40} for '{name}', which must be a number, 0 or more.")

    completed, duration_s = number("completed"), number("duration")
    if not completed or not duration_s:
        raise Refusal(f"In {where} no request was completed. Run the benchmark again.")
    output_tokens = number("total_output_tokens", 0 if "mean_ttft_ms" not in result else None) / completed
    if output_tokens:
        ttft_ms, tpot_ms = number("mean_ttft_ms"), number("mean_tpot_ms")
    else:
        ttft_ms, tpot_ms = number("mean_e2el_ms"), 0
    latency_ms = number("mean_e2el_ms", ttft_ms + tpot_ms * max(0, output_tokens - 1))
    if not ttft_ms or not latency_ms:
        raise Refusal(f"In {where} the requests took no time. Run the benchmark again.")

    assumptions, named = [], REPLICAS_IN_NAME.search(file_name)
    replicas = max(1, number("replicas", int(named[1]) if named else 1))
    if result.get("replicas") is None:
        taken = f"{replicas}, from the file's name" if named else "1"
        assumptions.append(
            f"The benchmark does not say how many replicas served it, so that is assumed to be {taken}. "
            "Record the number with its --metadata replicas=N."
        )
    if completed < 0.95 * number("num_prompts", completed):
        assumptions.append("Some of the benchmark's requests failed, and are assumed to have cost nothing.")
    return BenchmarkRun(
        model_id=str(result.get("model_id", "")),
        requests_per_s=completed / duration_s / replicas,
        prompt_tokens=max(1, number("total_input_tokens") / completed),
        output_tokens=output_tokens,
        ttft_s=ttft_ms / 1000,
        tpot_s=tpot_ms / 1000,
        median_itl_s=min(tpot_ms, number("median_itl_ms", 0) or tpot_ms) / 1000,
        latency_s=latency_ms / 1000,
        assumptions=tuple(assumptions),
    )


def replica_model_of(runs: Sequence[BenchmarkRun]) -> ReplicaModel:
    if len(model_ids := sorted({run.model_id for run in runs})) > 1:
        raise Refusal(f"The results are for different models: {', '.join(model_ids)}. Give only one model's.")
    lightest, heaviest = (pick(runs, key=lambda run: run.concurrency) for pick in (min, max))
    assumed = list(dict.fromkeys(note for run in runs for note in run.assumptions))
    prefill_s, tpot_s = lightest.ttft_s, lightest.tpot_s
    if lightest.concurrency >= SINGLE_REQUEST:
        # Prefill cannot take longer than the time between requests. The rest of the TTFT was queueing.
        prefill_s, tpot_s = min(prefill_s, 1 / lightest.requests_per_s), lightest.median_itl_s
        assumed.append(
            f"No run had a request alone, so its times come from a run at concurrency "
            f"{lightest.concurrency:.1f}: {prefill_s * 1000:.0f} ms of prefill, and "
            f"{tpot_s * 1000:.1f} ms a token."
        )
    assumed.append("The time to first token is assumed to be proportional to the prompt's length.")
    prompt_token_s = max(prefill_s - tpot_s, prefill_s / 100) / lightest.prompt_tokens

    def alone_s(run: BenchmarkRun) -> float:
        return prompt_token_s * run.prompt_tokens + tpot_s * run.output_tokens

    batched = [run for run in runs if run.concurrency >= SINGLE_REQUEST]
    curve = rising_curve((run.concurrency, run.latency_s / alone_s(run)) for run in batched)
    if len(curve) == 1 or curve[-1][1] == 1:
        slope = round(max(MIN_ASSUMED_SLOPE, min(1, prefill_s / alone_s(lightest))), 3)
        curve = (*curve, (curve[-1][0] + 1, 1 + slope))
        assumed.append(f"No run shows a slowdown, so each further request is assumed to add {slope:.0%}.")
    else:
        concurrency, factor = curve[-1]
        assumed.append(
            f"At concurrency {concurrency:g}, a request takes {factor:.2f} times as long as alone. "
            "Beyond that, the slowdown is extrapolated in a straight line."
        )
    model = ReplicaModel(0, prompt_token_s, tpot_s, lightest.prompt_tokens, lightest.output_tokens, curve)
    max_slots = min(MAX_SLOTS, MAX_EXTRAPOLATION * max(2, heaviest.concurrency))
    doublings = np.array([2.0**power for power in range(int(math.log2(max_slots)) + 1)])
    slots = worthwhile_slots(zip(doublings.tolist(), model.slowdown_at(doublings).tolist(), strict=True))
    if slots > round(heaviest.concurrency * 1.05):
        assumed.append(f"A replica is assumed to have {slots} slots, which is more than any run filled.")
    return replace(model, slots=slots, assumptions=tuple(assumed))
