"""How long one replica takes over a request, alone and in company."""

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

# Twice the slots must give this much more throughput. At less, requests take over 1.6 times as long for it.
WORTHWHILE_GAIN = 1.25


@dataclass(frozen=True)
class ReplicaModel:
    # With the replica to itself, a request takes the first, and the others for each of its tokens.
    fixed_s: float
    prompt_token_s: float
    output_token_s: float
    # The request that it was measured with, which stands in where traffic has no token counts.
    prompt_tokens: float
    output_tokens: float
    # Requests on the replica, and how many times as long each then takes. It begins with (1, 1), and rises.
    slowdown: tuple[tuple[float, float], ...] = ((1, 1),)
    # Recommended.
    slots: int | None = None
    # What was assumed and not measured, in sentences for whoever reads the advice.
    assumptions: tuple[str, ...] = ()

    @property
    def typical_s(self) -> float:
        return self.alone_s(self.prompt_tokens, self.output_tokens)

    def alone_s(self, prompt_tokens: Tokens, output_tokens: Tokens) -> Tokens:
        return self.fixed_s + self.prompt_token_s * prompt_tokens + self.output_token_s * output_tokens

    def slowdown_at(self, concurrency: Floats) -> Floats:
        """Past the last point, the line through the last two goes on."""
        levels, factors = np.array(self.slowdown, dtype=float).T
        slope = (factors[-1] - factors[-2]) / (levels[-1] - levels[-2]) if len(levels) > 1 else 0
        return np.asarray(
            np.interp(concurrency, levels, factors) + slope * np.maximum(0, concurrency - levels[-1])
        )


def rising_curve(measured: Iterable[tuple[float, float]]) -> Curve:
    """Of (requests on the replica, slowdown). Company never speeds a request up, so a dip is noise."""
    by_concurrency = defaultdict(list)
    for concurrency, slowdown in measured:
        if round(concurrency, 1) > 1:
            by_concurrency[round(concurrency, 1)].append(slowdown)
    levels = sorted(by_concurrency)
    factors = accumulate((round(fmean(by_concurrency[each]), 3) for each in levels), max, initial=1.0)
    return tuple(zip([1, *levels], factors, strict=True))


def worthwhile_slots(curve: Iterable[tuple[float, float]]) -> int:
    slots = throughput = 1.0
    for concurrency, slowdown in curve:
        if concurrency / slowdown >= throughput * WORTHWHILE_GAIN ** math.log2(concurrency / slots):
            slots, throughput = concurrency, concurrency / slowdown
    return round(slots)
