"""The default scaling rule, untuned, against HPA, Knative and Ray, each tuned in hindsight.

python -m benchmarks.sizing.rules --traces DIR [--cache FILE]
"""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.report import Row, Table, Target, at_least, at_most, progress, ratio
from benchmarks.sizing.peers import Hpa, Knative, Ray
from fleetops.sizing.pace import Pace
from fleetops.sizing.reading import Hints, read_traffic
from fleetops.sizing.arrivals import NEIGHBOURS
from fleetops.sizing.simulation.control import Rule
from fleetops.sizing.simulation.course import PROMISED, Course
from fleetops.sizing.simulation.simulator import Simulator
from fleetops.sizing.simulation.system import Size, System
from fleetops.sizing.simulation.workload import Workload
from fleetops.sizing.trace import Requests
from serving.scaling import Memory, Readings, scale

DAY_S = 86_400
PACE = Pace(fixed_s=0, prompt_token_s=1 / 8000, output_token_s=0.03, prompt_tokens=1155, output_tokens=211)
SLOTS, QUEUE_TARGET_S, MEAN_RATE = 16, 1, 16
COLD_STARTS_S = (2, 70, 300)
SIZE = Size(1, 10_000)
TOKENS = "azure-2023-conversation-requests.csv"
MOST_RATIO = 1.05


@dataclass(frozen=True)
class Days:
    name: str
    file: str
    first: int
    count: int
    # The others are only reported.
    judged: bool = True


TRACES = (
    Days("Azure", "azure-2024-conversation-day-per-minute.csv", 0, 1),
    Days("DeepSeek-R1", "servegen-deepseek-r1-day.csv", 0, 1),
    Days("m-large", "servegen-m-large-fortnight.csv", 0, 2),
    Days("BurstGPT", "burstgpt-three-weeks-hourly.csv", 9, 1, judged=False),
)


def workload_of(folder: Path, days: Days, *, rate: float = MEAN_RATE, seed: int = 0) -> Workload:
    trace = read_traffic([folder / days.file], Hints())
    trace = trace.between(days.first * DAY_S, (days.first + days.count) * DAY_S)
    counts = np.random.default_rng(seed).poisson(trace.counts * rate * trace.span_s / trace.total)
    sample = _token_sample(folder, trace.span_s)
    return Workload(replace(trace, counts=counts.astype(float), requests=sample), PACE, seed=seed)


def _token_sample(folder: Path, span_s: float) -> Requests:
    """Evenly spaced by length, and no more than a workload draws from at once: the mix never drifts."""
    log = read_traffic([folder / TOKENS], Hints()).requests
    by_length = np.argsort(PACE.alone_s(log.prompt_tokens, log.output_tokens), kind="stable")
    chosen = by_length[((np.arange(NEIGHBOURS) + 0.5) * len(log) / NEIGHBOURS).astype(np.intp)]
    sample = log.pick(np.random.default_rng(0).permutation(chosen))
    return replace(sample, arrived_s=np.linspace(0, span_s, NEIGHBOURS, endpoint=False))
