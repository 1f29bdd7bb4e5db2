"""Decides whether a replica is much slower than its peers on similar requests. It does no I/O."""

import heapq
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from serving.protocol.health_reports import LatencySample

# A response is slow if it takes SLOW_FACTOR times as long as expected, and at least NOISE_S longer.
SLOW_FACTOR, NOISE_S = 2.5, 0.05
# Of the last CONSIDERED responses, the latest COMPARED that have similar ones on a peer are compared.
CONSIDERED, COMPARED, SLOW_NEEDED = 12, 6, 5
NEIGHBOURS = 3
# Two requests are similar if their sizes are within this factor.
SIMILAR_FACTOR = 4
# The cost of a prompt token relative to an output token: on a large GPU, and on a CPU.
PROMPT_TOKEN_COSTS = (0.005, 0.5)


class TimedSample(NamedTuple):
    ended_at: float
    sample: LatencySample


def slowdown(own: Sequence[TimedSample], peers: Sequence[TimedSample]) -> float | None:
    """How many times slower the latest responses were, if nearly all were slow. `own` is oldest first."""
    compared = []
    for ended_at, sample in reversed(own[-CONSIDERED:]):
        # Peers' earlier responses are ignored, so that no replica is blamed when the whole fleet slows.
        concurrent = [each.sample for each in peers if each.ended_at >= ended_at - sample.seconds]
        if expected_s := _expected_seconds(sample, concurrent):
            compared.append((sample.seconds, expected_s))
        if len(compared) == COMPARED:
            break
    slow = [took / due for took, due in compared if took > max(SLOW_FACTOR * due, due + NOISE_S)]
    return statistics.median(slow) if len(slow) >= SLOW_NEEDED else None


def _expected_seconds(sample: LatencySample, others: Sequence[LatencySample]) -> float | None:
    """What a peer would have taken. Every difference between the requests counts in this replica's favour."""
    similar = (each for each in others if 1 / SIMILAR_FACTOR <= _size_ratio(sample, each) <= SIMILAR_FACTOR)
    nearest = heapq.nsmallest(NEIGHBOURS, similar, key=lambda other: _distance(sample, other))
    scaled = [other.seconds * _allowance(sample, other) for other in nearest]
    return statistics.median_high(scaled) if scaled else None


def _size_ratio(sample: LatencySample, other: LatencySample) -> float:
    """The ratio of the two requests' work, on whichever kind of device makes it larger."""
    return max(
        (1 + sample.output_tokens + sample.prompt_tokens * cost)
        / (1 + other.output_tokens + other.prompt_tokens * cost)
        for cost in PROMPT_TOKEN_COSTS
    )


def _allowance(sample: LatencySample, other: LatencySample) -> float:
    # Time falls less than in proportion to size, and rises at most in proportion to concurrency.
    ratio = _size_ratio(sample, other)
    return max(ratio, math.sqrt(ratio)) * max(1, sample.concurrency / other.concurrency)


def _distance(sample: LatencySample, other: LatencySample) -> float:
    ratios = (
        (sample.output_tokens + 1) / (other.output_tokens + 1),
        (sample.prompt_tokens + 1) / (other.prompt_tokens + 1),
        sample.concurrency / other.concurrency,
    )
    return sum(abs(math.log(ratio)) for ratio in ratios)
