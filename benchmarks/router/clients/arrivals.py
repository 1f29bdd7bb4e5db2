"""Draws the arrival times of an open loop."""

import random
from collections.abc import Iterator, Sequence


def poisson(stages: Sequence[tuple[float, float]], chance: random.Random) -> Iterator[float]:
    """A stage is a duration in seconds, and its arrivals a second."""
    end = 0.0
    for seconds, rate in stages:
        now, end = end, end + seconds
        while (now := now + chance.expovariate(rate)) < end:
            yield now
