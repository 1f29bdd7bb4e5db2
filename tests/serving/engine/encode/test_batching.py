import random

import pytest

from serving.engine.encode.batching import Batcher, Job


def job(*lengths):
    return Job([[0] * length for length in lengths], lambda error: None)


@pytest.mark.slow
def test_every_text_is_read_once_in_passes_of_bounded_size_and_padding():
    rng, batcher = random.Random(0), Batcher(max_tokens=500, pass_cost_tokens=30)
    jobs = [job(*(rng.randint(1, 120) for _ in range(rng.choice([1, 1, 5, 300])))) for _ in range(30)]
    batcher.jobs.extend(jobs)
    sizes = []
    while batch := batcher.next_batch():
        lengths = [len(item.tokens) for item in batch]
        assert max(lengths) * len(batch) <= min(500, sum(lengths) + 30)
        sizes.append(len(batch))
        for item in batch:
            item.accept(len(item.tokens))
    assert sum(sizes) == sum(len(each.texts) for each in jobs) > 5 * len(sizes)
    assert all(each.finished and each.results == dict(enumerate(map(len, each.texts))) for each in jobs)


def test_one_text_does_not_wait_for_a_large_request_and_an_abandoned_one_is_not_read():
    batcher, large, single = Batcher(max_tokens=500, pass_cost_tokens=30), job(*[100] * 2000), job(3)
    batcher.jobs.extend([large, single])
    assert [{item.job for item in batcher.next_batch()} for _ in range(2)] == [{large}, {single}]
    large.finished = True
    assert batcher.next_batch() == []
