import asyncio
import threading
from types import SimpleNamespace

from aiohttp.test_utils import TestClient, TestServer

from serving.engine.generate.blocks import BLOCK_TOKENS
from serving.engine.server import Server
from tests.support.engine import generation, generator_for


def test_requests_that_the_cache_holds_back_count_as_waiting(tiny_model):
    block_bytes = generator_for(tiny_model).path.bytes_per_token * BLOCK_TOKENS
    generator = generator_for(tiny_model, kv_cache_bytes=5 * block_bytes)

    def load():
        metrics = generator.metrics()
        return metrics.requests_running, metrics.requests_waiting, metrics.kv_cache_usage_ratio

    for token in (5, 6, 7):
        generator.submit(generation([token] * 60, max_new_tokens=40))
    assert load() == (3, 0, 0)
    generator.step()
    assert load() == (2, 1, 4 / 5)
    generator.submit(late := generation([8] * 60))
    assert load() == (2, 2, 4 / 5)
    late.finished = True
    while not generator.metrics().preemptions_total:
        assert generator.step()
    # The second waits again, and the third is short enough to overtake it.
    assert load() == (2, 1, 1)
    while generator.step():
        pass
    metrics = generator.metrics()
    assert (load(), metrics.kv_cache_tokens) == ((0, 0, 0), 5 * BLOCK_TOKENS)
    # A preempted request is not looked up twice, and its own blocks are no hits.
    assert (metrics.prefix_cache_queried_tokens_total, metrics.prefix_cache_hit_tokens_total) == (180, 0)


def test_the_page_answers_in_the_middle_of_a_step(tiny_model):
    generator = generator_for(tiny_model)
    forward, began, may_end = generator.forward, threading.Event(), threading.Event()

    def held(spans):
        began.set()
        may_end.wait(30)
        return forward(spans)

    async def page():
        server = Server("tiny", "key", 8, {}, SimpleNamespace(steps=generator, served={}))
        async with TestClient(TestServer(server.application())) as client:
            return await (await client.get("/metrics", headers={"Authorization": "Bearer key"})).text()

    generator.forward = held
    generator.submit(generation([5] * 10))
    step = threading.Thread(target=generator.step)
    step.start()
    assert began.wait(30)
    text, stepping = asyncio.run(page()), step.is_alive()
    may_end.set()
    step.join()
    assert stepping
    assert {"fleetops_engine_requests_running 1.0", "fleetops_engine_slots 8.0"} <= set(text.splitlines())
