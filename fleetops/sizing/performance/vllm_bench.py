"""A replica's pace, worked out from the results that `vllm bench serve` saves."""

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
# Below this many requests at once, a run shows a request alone.
ALONE = 1.2
LEAST_ASSUMED_SLOPE = 0.05
# The slots go no further beyond the busiest run.
MOST_EXTRAPOLATION = 4


@dataclass(frozen=True)
class Run:
    """Means, for one replica."""

    model: str
    requests_per_s: float
    prompt_tokens: float
    output_tokens: float
    first_token_s: float
    token_s: float
    # The median gap between tokens, which leaves out the pauses in which other prompts were read.
    step_s: float
    latency_s: float
    doubts: tuple[str, ...]

    @property
    def company(self) -> float:
        return self.requests_per_s * self.latency_s


def is_result(document: dict[str, Any]) -> bool:
    return "completed" in document or "request_throughput" in document


def run_in(result: dict[str, Any], file_name: str, where: str) -> Run:
    def figure(name: str, otherwise: float | None = None) -> float:
        if result.get(name) is None:
            if otherwise is None:
                raise Refusal(
                    f"{where} has no '{name}'. Run `vllm bench serve` with --save-result and "
                    "--percentile-metrics ttft,tpot,itl,e2el."
                )
            return otherwise
        # --metadata saves its values as text.
        with suppress(ValueError, TypeError, OverflowError):
            if (value := float(result[name])) == 0 or 1e-9 < value < 1e15:
                return value
        raise Refusal(f"{where} has {result[name]!r:.40} for '{name}', where a number from 0 belongs.")

    completed, duration_s = figure("completed"), figure("duration")
    if not completed or not duration_s:
        raise Refusal(f"In {where} no request was completed. Run the benchmark again.")
    output_tokens = figure("total_output_tokens", 0 if "mean_ttft_ms" not in result else None) / completed
    if output_tokens:
        first_token_ms, token_ms = figure("mean_ttft_ms"), figure("mean_tpot_ms")
    else:
        first_token_ms, token_ms = figure("mean_e2el_ms"), 0
    latency_ms = figure("mean_e2el_ms", first_token_ms + token_ms * max(0, output_tokens - 1))
    if not first_token_ms or not latency_ms:
        raise Refusal(f"In {where} the requests took no time. Run the benchmark again.")

    doubts, named = [], REPLICAS_IN_NAME.search(file_name)
    replicas = max(1, figure("replicas", int(named[1]) if named else 1))
    if result.get("replicas") is None:
        taken = f"{replicas}, from the file's name" if named else "1"
        doubts.append(
            f"The benchmark does not say how many replicas answered it, so that is taken to be {taken}. "
            "Its --metadata replicas=N says so."
        )
    if completed < 0.95 * figure("num_prompts", completed):
        doubts.append("Some of the benchmark's requests failed, and are taken to have cost nothing.")
    return Run(
        model=str(result.get("model_id", "")),
        requests_per_s=completed / duration_s / replicas,
        prompt_tokens=max(1, figure("total_input_tokens") / completed),
        output_tokens=output_tokens,
        first_token_s=first_token_ms / 1000,
        token_s=token_ms / 1000,
        step_s=min(token_ms, figure("median_itl_ms", 0) or token_ms) / 1000,
        latency_s=latency_ms / 1000,
        doubts=tuple(doubts),
    )


def replica_model_of(runs: Sequence[Run]) -> ReplicaModel:
    if len(models := sorted({run.model for run in runs})) > 1:
        raise Refusal(f"The results are of different models: {', '.join(models)}. Give those of one.")
    quietest, busiest = (pick(runs, key=lambda run: run.company) for pick in (min, max))
    assumed = list(dict.fromkeys(doubt for run in runs for doubt in run.doubts))
    reading_s, token_s = quietest.first_token_s, quietest.token_s
    if quietest.company >= ALONE:
        # Any more than the time between requests was spent waiting behind other prompts.
        reading_s, token_s = min(reading_s, 1 / quietest.requests_per_s), quietest.step_s
        assumed.append(
            f"No run had a request alone, so its times come from one with {quietest.company:.1f} at once on "
            f"a replica: {reading_s * 1000:.0f} ms for the prompt, and {token_s * 1000:.1f} ms a token."
        )
    assumed.append("The time to the first token is taken to grow in proportion to the prompt.")
    prompt_token_s = max(reading_s - token_s, reading_s / 100) / quietest.prompt_tokens

    def alone_s(run: Run) -> float:
        return prompt_token_s * run.prompt_tokens + token_s * run.output_tokens

    curve = rising_curve((run.company, run.latency_s / alone_s(run)) for run in runs if run.company >= ALONE)
    if len(curve) == 1 or curve[-1][1] == 1:
        slope = round(max(LEAST_ASSUMED_SLOPE, min(1, reading_s / alone_s(quietest))), 3)
        curve = (*curve, (curve[-1][0] + 1, 1 + slope))
        assumed.append(f"No run shows a slowdown, so each further request is taken to add {slope:.0%}.")
    else:
        company, factor = curve[-1]
        assumed.append(
            f"With {company:g} at once, a request takes {factor:.2f} times as long. "
            "With more, the slowdown is taken to go on in a straight line."
        )
    pace = ReplicaModel(0, prompt_token_s, token_s, quietest.prompt_tokens, quietest.output_tokens, curve)
    most = min(MAX_SLOTS, MOST_EXTRAPOLATION * max(2, busiest.company))
    doublings = np.array([2.0**power for power in range(int(math.log2(most)) + 1)])
    slots = worthwhile_slots(zip(doublings.tolist(), pace.slowdown_at(doublings).tolist(), strict=True))
    if slots > round(busiest.company * 1.05):
        assumed.append(f"A replica is taken to have {slots} slots, which is more than any run filled.")
    return replace(pace, slots=slots, assumptions=tuple(assumed))
