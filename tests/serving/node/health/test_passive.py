import random

import pytest

from serving.node.health.passive import TimedSample, slowdown
from serving.protocol.health_reports import LatencySample

# Seconds to read a token and to write one, and how much each concurrent request slows a step.
DEVICES = {"GPU": (1 / 8000, 0.03, 0.02), "CPU": (0.01, 0.05, 0.15), "time-sliced": (0.001, 0.02, 1)}


def answers(rng, device, count, *, times=1, concurrency=(1, 8), scale=1, since=0):
    read_s, write_s, per_request = DEVICES[device]
    timed = []
    for number in range(count):
        prompt, written = (round(scale * rng.lognormvariate(mean, 0.9)) + 1 for mean in (6.5, 5))
        others = rng.randint(*concurrency)
        seconds = (0.02 + prompt * read_s + written * write_s) * (1 + per_request * (others - 1))
        sample = LatencySample(times * seconds * rng.uniform(0.8, 1.25), prompt, written, others)
        timed.append(TimedSample(since + number * 0.1, sample))
    return timed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "difference", [{}, {"concurrency": (8, 8)}, {"scale": 3}, {"scale": 0.1}, {"times": 1.5}]
)
def test_heavier_work_or_more_concurrency_is_not_slowness(device, difference):
    rng = random.Random(1)
    for _ in range(100):
        assert (
            slowdown(answers(rng, device, 12, **difference), answers(rng, device, 32, concurrency=(1, 3)))
            is None
        )


@pytest.mark.parametrize("device", DEVICES)
def test_a_replica_five_times_slower_is_found_with_one_peer(device):
    rng = random.Random(2)
    found = [slowdown(answers(rng, device, 6, times=5), answers(rng, device, 32)) for _ in range(100)]
    # From its first six answers. Each later one is another rng.
    assert sum(factor is not None for factor in found) >= 70
    assert all(2.5 < factor < 7 for factor in found if factor)


def test_nobody_is_slow_against_what_peers_did_before_the_whole_fleet_slowed():
    rng = random.Random(3)
    assert slowdown(answers(rng, "GPU", 12, times=5, since=10_000), answers(rng, "GPU", 32)) is None
