"""How long a request takes on one replica, given its tokens and the replica's concurrency."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean
from typing import TypeVar

import numpy as np

from fleetops.sizing.traffic.trace import Floats

Tokens = TypeVar("Tokens", float, Floats)
Curve = tuple[tuple[float, float], ...]

# Doubling the slots must multiply throughput by this. At less, latency grows by over 1.6 times.
WORTHWHILE_GAIN = 1.25


@dataclass(frozen=True)
class ReplicaModel:
    # The fields are stored under these names, in profile files and with advice.
    # Alone on the replica, a request takes `fixed_s` plus a time for each prompt and output token.
    fixed_s: float
    prompt_token_s: float
    output_token_s: float
    # The size of a typical request, used where the traffic has no token counts.
    prompt_tokens: float
    output_tokens: float
    # Pairs of (concurrency, service time relative to a request alone), rising from (1, 1).
    slowdown: tuple[tuple[float, float], ...] = ((1, 1),)
    slots: int | None = None  # The recommended number.
    # Sentences that tell the reader of the advice what was assumed and not measured.
    assumptions: tuple[str, ...] = ()

    @property
    def typical_s(self) -> float:
        return self.alone_s(self.prompt_tokens, self.output_tokens)

    def alone_s(self, prompt_tokens: Tokens, output_tokens: Tokens) -> Tokens:
        return self.fixed_s + self.prompt_token_s * prompt_tokens + self.output_token_s * output_tokens

    def slowdown_at(self, concurrency: Floats) -> Floats:
        """Interpolates `slowdown`, and extrapolates it linearly past its last point."""
        levels, factors = np.array(self.slowdown, dtype=float).T
        slope = (factors[-1] - factors[-2]) / (levels[-1] - levels[-2]) if len(levels) > 1 else 0
        return np.asarray(
            np.interp(concurrency, levels, factors) + slope * np.maximum(0, concurrency - levels[-1])
        )


def rising_curve(measured: Iterable[tuple[float, float]]) -> Curve:
    """Turns (concurrency, slowdown) measurements into a curve that never falls, since a dip is noise."""
    by_concurrency = defaultdict(list)
    for concurrency, slowdown in measured:
        if round(concurrency, 1) > 1:
            by_concurrency[round(concurrency, 1)].append(slowdown)
    levels = sorted(by_concurrency)
    factors = accumulate((round(fmean(by_concurrency[each]), 3) for each in levels), max, initial=1.0)
    return tuple(zip([1, *levels], factors, strict=True))


def worthwhile_slots(curve: Iterable[tuple[float, float]]) -> int:
    """Returns the highest concurrency on the curve that gains enough throughput for its latency."""
    slots = throughput = 1.0
    for concurrency, slowdown in curve:
        if concurrency / slowdown >= throughput * WORTHWHILE_GAIN ** math.log2(concurrency / slots):
            slots, throughput = concurrency, concurrency / slowdown
    return round(slots)
