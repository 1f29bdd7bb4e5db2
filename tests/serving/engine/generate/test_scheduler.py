import random

import pytest

from serving.api.errors import ApiError
from serving.engine.generate.blocks import BLOCK_TOKENS, IDLE_SHARE, BlockPool
from serving.engine.generate.generation import Piece, Token
from serving.engine.generate.scheduler import PREFILL_ONLY_CHUNKS, Scheduler
from tests.support.engine import generation

CHUNK = 40


def next_token(tokens):
    return 1 + hash(tuple(tokens)) % 3


class FakeEngine:
    """A model that caches, at each position, all the tokens up to it, and checks them when it reads."""

    def __init__(self, limit=100):
        self.cache = {}
        self.pool = BlockPool(limit, self)
        self.scheduler = Scheduler(self.pool, CHUNK)

    def allocate(self, number):
        assert number not in self.cache
        self.cache[number] = {}

    def free(self, number):
        del self.cache[number]

    def add(self, *generations):
        self.scheduler.waiting.extend(generations)
        return generations

    def step(self):
        spans = self.scheduler.next_step()
        for each, start, end in spans:
            for at in range(end):
                block, place = self.cache[each.blocks[at // BLOCK_TOKENS].number], at % BLOCK_TOKENS
                if at >= start:
                    assert place not in block
                    block[place] = each.tokens[: at + 1]
                elif at == start - 1 or place == BLOCK_TOKENS - 1:
                    assert block[place] == each.tokens[: at + 1]
        self.scheduler.finish(spans)
        for span in [span for span in spans if span.needs_logits]:
            span.generation.accept(Token(next_token(span.generation.tokens)))
        return {span.generation: span.length for span in spans}

    def drain(self):
        while self.step():
            pass


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(30))
def test_under_any_load_every_answer_is_right_and_the_budget_holds(seed):
    rng = random.Random(seed)
    engine, most = FakeEngine(), rng.choice([10, 16, 60])
    prefixes = [rng.choices((1, 2, 3), k=150) for _ in range(3)]
    sent, cancelled = [], set()
    for _ in range(150):
        if rng.random() < 0.3:
            prompt = rng.choice(prefixes)[: rng.randrange(150)] + rng.choices((1, 2), k=rng.randint(1, 40))
            sent += engine.add(generation(prompt, rng.randint(1, 60)))
        if rng.random() < 0.05 and (live := [each for each in sent if not each.finished]):
            cancelled.add(victim := rng.choice(live))
            victim.finished = True
        if len(sent) < 2 or rng.random() < 0.05:
            engine.pool.set_limit(rng.randint(8, most), most)
        finished, oldest = [each for each in sent if each.finished], engine.scheduler.running[:1]
        stepped = engine.step()

        running = engine.scheduler.running
        assert not any(each.blocks or each in stepped for each in finished)
        assert all(each in stepped or each in finished for each in oldest)
        assert sum(count for count in stepped.values() if count > 1) <= CHUNK * PREFILL_ONLY_CHUNKS
        assert engine.pool.in_use == len({block for each in running for block in each.blocks})
        assert len(engine.cache) == engine.pool.resident <= engine.pool.limit
        assert max(engine.cache, default=0) < most
    engine.drain()

    assert engine.pool.in_use == 0
    assert len(engine.cache) <= engine.pool.limit * IDLE_SHARE
    for each in set(sent) - cancelled:
        assert each.output_length == each.max_new_tokens
        assert each.new_tokens == [
            next_token(each.tokens[:at]) for at in range(each.prompt_length, len(each.tokens))
        ]


def test_a_long_prompt_is_prefilled_in_chunks_while_others_decode():
    engine = FakeEngine()
    [short] = engine.add(generation([1, 2, 3]))
    assert engine.step() == {short: 3}
    [long] = engine.add(generation([1] * (CHUNK + 9)))
    assert engine.step() == {short: 1, long: CHUNK}
    assert engine.step() == {short: 1, long: 9}
    assert (short.output_length, long.output_length) == (3, 1)


def test_a_short_prompt_does_not_wait_behind_long_ones():
    engine = FakeEngine()
    *_, short = engine.add(generation([1] * 900), generation([2] * 900), generation([3] * 20))
    engine.step()
    assert short.output_length == 1


def test_a_later_turn_prefills_only_what_is_new():
    engine = FakeEngine()
    [first] = engine.add(generation([1] * 50, 20))
    engine.drain()
    [second] = engine.add(generation([*first.tokens, 2, 2]))
    assert engine.step() == {second: 72 - 2 * BLOCK_TOKENS}
    assert second.cached_tokens == 2 * BLOCK_TOKENS


def test_when_the_cache_is_full_the_youngest_is_preempted_and_then_finishes():
    engine = FakeEngine(limit=6)
    old, young = engine.add(generation([1] * 60, 100), generation([2] * 60, 100))
    while not old.finished:
        engine.step()
    assert 0 < young.output_length < old.output_length == 100
    engine.drain()
    assert young.output_length == 100


def test_a_probe_overtakes_a_request_that_waits_for_memory():
    engine = FakeEngine(limit=8)
    _, waiting, probe = engine.add(generation([1] * 150, 30), generation([2] * 150), generation([3] * 40))
    for _ in range(12):
        engine.step()
    assert (probe.finished, waiting.output_length) == (True, 0)


def test_a_request_waits_out_a_shortage_but_is_refused_once_it_is_over_the_budget():
    engine = FakeEngine()
    [large] = engine.add(generation([1] * 200))
    engine.step()
    engine.pool.set_limit(4, budget=100)
    assert (engine.step(), large.finished) == ({}, False)
    engine.pool.set_limit(4, budget=4)
    engine.drain()
    assert isinstance(error := large.delivered[-1], ApiError)
    assert (error.status, engine.pool.in_use) == (503, 0)


def test_an_end_token_stops_a_generation_and_releases_its_buffered_text():
    ending = generation([1], end_tokens=[0], stop=["ab"])
    for token in (ord("a"), 0):
        ending.accept(Token(token))
    assert ending.delivered == [Piece(0, "a", "stop", [])]
