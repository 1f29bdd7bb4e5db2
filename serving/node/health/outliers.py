"""Whether a replica is much slower than its peers on like work. No I/O, and no clock."""

import heapq
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from serving.protocol.health_reports import LatencySample

MUCH_SLOWER = 2.5
# Less than this is the noise of a busy host.
NOTICEABLE_S = 0.05
ANSWERS_JUDGED, SLOW_ANSWERS_NEEDED = 6, 5
ANSWERS_CONSIDERED = 12
NEIGHBOURS = 3
# An answer with no peer's within this factor of its size is not judged.
LIKE_WORK = 4
# Of reading a token, beside writing one: on a large GPU, and on a CPU.
READ_COSTS = (0.005, 0.5)


class Timed(NamedTuple):
    ended_at: float
    pace: LatencySample


def slowdown(own: Sequence[Timed], peers: Sequence[Timed]) -> float | None:
    """How many times slower its latest answers were, if nearly all were much slower. Oldest first."""
    latest = own[-ANSWERS_CONSIDERED:]
    compared = []
    for ended_at, pace in reversed(latest):
        # Only what peers did meanwhile or since: when a whole fleet slows, nobody is to blame.
        meanwhile = [each.pace for each in peers if each.ended_at >= ended_at - pace.seconds]
        if fair_s := _fair_seconds(pace, meanwhile):
            compared.append((pace.seconds, fair_s))
        if len(compared) == ANSWERS_JUDGED:
            break
    slow = [took / fair for took, fair in compared if took > max(MUCH_SLOWER * fair, fair + NOTICEABLE_S)]
    return statistics.median(slow) if len(slow) >= SLOW_ANSWERS_NEEDED else None


def _fair_seconds(pace: LatencySample, others: Sequence[LatencySample]) -> float | None:
    """What a peer would have taken. Every difference in the work is read in this replica's favour."""
    alike = (other for other in others if 1 / LIKE_WORK <= _growth(pace, other) <= LIKE_WORK)
    nearest = heapq.nsmallest(NEIGHBOURS, alike, key=lambda other: _distance(pace, other))
    scaled = [other.seconds * _allowance(pace, other) for other in nearest]
    return statistics.median_high(scaled) if scaled else None


def _growth(pace: LatencySample, other: LatencySample) -> float:
    """On whichever device makes it larger."""
    return max(
        (1 + pace.written_tokens + pace.prompt_tokens * cost)
        / (1 + other.written_tokens + other.prompt_tokens * cost)
        for cost in READ_COSTS
    )


def _allowance(pace: LatencySample, other: LatencySample) -> float:
    # Less work saves less than its share of the time, and company costs at most its share.
    growth = _growth(pace, other)
    return max(growth, math.sqrt(growth)) * max(1, pace.company / other.company)


def _distance(pace: LatencySample, other: LatencySample) -> float:
    ratios = (
        (pace.written_tokens + 1) / (other.written_tokens + 1),
        (pace.prompt_tokens + 1) / (other.prompt_tokens + 1),
        pace.company / other.company,
    )
    return sum(abs(math.log(ratio)) for ratio in ratios)
