"""Finds the concurrency beyond which a server gets no more done, from the times of unstreamed answers.

A server that reports nothing and streams nothing shows its queue in no other way. No I/O.
"""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from serving.node.health.passive import PROMPT_TOKEN_COSTS
from serving.protocol.health_reports import LatencySample

SAMPLES_PER_LEVEL, MIN_SAMPLES = 16, 8
# A level is compared with those from this many times as high, and again from twice that.
BEYOND = 1.5
# Throughput there is flat if it is within these shares of the level's own. Less means that the speed changed.
FLAT = (0.6, 1.15)
DISPROVED_AT = 1.35
# Shorter answers are mostly the router's time, and a server needs several at hand to stay busy.
SHORTEST_S = 0.25
# The test is repeated at every answer, so it must be strict.
MIN_EXPONENT, STANDARD_ERRORS = 0.3, 3.5


class ThroughputCurve:
    def __init__(self) -> None:
        self.limit: int | None = None
        self.has_had_limit = False
        # The highest concurrency at which an answer has come, since there was last a limit.
        self.tried = 0
        self._levels = defaultdict[int, deque[LatencySample]](lambda: deque(maxlen=SAMPLES_PER_LEVEL))

    def add(self, samples: Sequence[LatencySample]) -> None:
        if samples:
            for sample in samples:
                self._levels[_level_of(sample.concurrency)].append(sample)
                self.tried = max(self.tried, sample.concurrency)
            if found := next(filter(None, map(self._limit_at, sorted(self._levels))), None):
                self.assume(found)
            elif self.limit and self._gains_beyond(self.limit):
                self.limit = None

    def assume(self, limit: int) -> None:
        """Sets a limit, which stays until more throughput is seen beyond it."""
        self.limit = self.tried = limit
        self.has_had_limit = True

    def _gains_beyond(self, limit: int) -> bool:
        own, near = (
            self._between(limit / BEYOND, limit + 1),
            self._between(_level_of(math.ceil(BEYOND * limit)), 2 * BEYOND * limit),
        )
        cost = PROMPT_TOKEN_COSTS[0]
        return (
            bool(own)
            and len(near) >= MIN_SAMPLES
            and _throughput(near, cost) > DISPROVED_AT * _throughput(own, cost)
        )

    def _limit_at(self, level: int) -> int | None:
        near = self._between(BEYOND * level, 2 * BEYOND * level)
        far = self._between(2 * BEYOND * level, math.inf)
        groups = [each for each in (near, far, near + far) if len(each) >= MIN_SAMPLES]
        own = self._levels[level]
        ratios = [
            _throughput(group, cost) / _throughput(own, cost)
            for group in groups
            for cost in PROMPT_TOKEN_COSTS
        ]
        if not groups or not all(FLAT[0] <= ratio <= FLAT[1] for ratio in ratios):
            return None
        seconds = sum(map(_seconds, groups[-1]))
        if seconds < 2 * SHORTEST_S * len(groups[-1]) or not _times_rise(self._between(level, math.inf)):
            return None
        answers_a_second = sum(each.concurrency for each in groups[-1]) / seconds
        # Whatever throughput is still to be had needs as many more slots.
        return max(level, round(level * max(ratios)), int(SHORTEST_S * answers_a_second))

    def _between(self, low: float, high: float) -> list[LatencySample]:
        return [each for level, samples in self._levels.items() if low <= level < high for each in samples]


def _level_of(concurrency: int) -> int:
    """Exact up to 8, and then four levels for each doubling."""
    step = 1 << max(0, concurrency.bit_length() - 3)
    return concurrency // step * step


def _times_rise(samples: Sequence[LatencySample]) -> bool:
    """Whether time grows with concurrency, by more than chance explains. In a queue the exponent is 1."""
    levels = [math.log(each.concurrency) for each in samples]
    times = [math.log(_seconds(each) / _work(each, PROMPT_TOKEN_COSTS[0])) for each in samples]
    slope, intercept = statistics.linear_regression(levels, times)
    residuals = sum(
        (time - intercept - slope * level) ** 2 for level, time in zip(levels, times, strict=True)
    )
    error = math.sqrt(residuals / (len(samples) - 2) / (len(samples) * statistics.pvariance(levels)))
    return slope - STANDARD_ERRORS * error > MIN_EXPONENT


def _work(sample: LatencySample, prompt_cost: float) -> float:
    return 1 + sample.output_tokens + prompt_cost * sample.prompt_tokens


def _seconds(sample: LatencySample) -> float:
    return max(1e-6, sample.seconds + sample.waited_s)


def _throughput(samples: Iterable[LatencySample], prompt_cost: float) -> float:
    """By Little's law, in output tokens a second. A prompt token counts as `prompt_cost` of one."""
    work = seconds = 0.0
    for each in samples:
        work += each.concurrency * _work(each, prompt_cost)
        seconds += _seconds(each)
    return work / seconds
