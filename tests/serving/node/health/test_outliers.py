import random

import pytest

from serving.node.health.outliers import Timed, slowdown
from serving.protocol.health_reports import LatencySample

# Seconds to read a token and to write one, and how much each other request slows a step.
DEVICES = {"GPU": (1 / 8000, 0.03, 0.02), "CPU": (0.01, 0.05, 0.15), "time-sliced": (0.001, 0.02, 1)}


def answers(chance, device, count, *, times=1, company=(1, 8), scale=1, since=0):
    read_s, write_s, crowding = DEVICES[device]
    timed = []
    for number in range(count):
        prompt, written = (round(scale * chance.lognormvariate(mean, 0.9)) + 1 for mean in (6.5, 5))
        others = chance.randint(*company)
        seconds = (0.02 + prompt * read_s + written * write_s) * (1 + crowding * (others - 1))
        pace = LatencySample(times * seconds * chance.uniform(0.8, 1.25), prompt, written, others)
        timed.append(Timed(since + number * 0.1, pace))
    return timed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("hardship", [{}, {"company": (8, 8)}, {"scale": 3}, {"scale": 0.1}, {"times": 1.5}])
def test_heavier_work_or_more_company_is_not_slowness(device, hardship):
    chance = random.Random(1)
    for _ in range(100):
        assert (
            slowdown(answers(chance, device, 12, **hardship), answers(chance, device, 32, company=(1, 3)))
            is None
        )


@pytest.mark.parametrize("device", DEVICES)
def test_a_replica_five_times_slower_is_found_with_one_peer(device):
    chance = random.Random(2)
    found = [slowdown(answers(chance, device, 6, times=5), answers(chance, device, 32)) for _ in range(100)]
    # From its first six answers. Each later one is another chance.
    assert sum(factor is not None for factor in found) >= 70
    assert all(2.5 < factor < 7 for factor in found if factor)


def test_nobody_is_slow_against_what_peers_did_before_the_whole_fleet_slowed():
    chance = random.Random(3)
    assert slowdown(answers(chance, "GPU", 12, times=5, since=10_000), answers(chance, "GPU", 32)) is None
