"""A router and a node agent in front of an engine that takes more requests than it can run."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.processes import FROM_THIS_CHECKOUT, PYTHON, Server
from benchmarks.router.loopback import free_port
from benchmarks.router.upstreams.batching import flags_of
from benchmarks.router.upstreams.steps import Engine
from benchmarks.router.upstreams.wire import MODEL
from serving.protocol import replica_limits, routing_table
from serving.protocol.capacity import Limit
from serving.protocol.messages import StartCommand
from serving.protocol.routing_table import RoutingConfig, RoutingTable, Target
from tests.support.http import CLIENT
from tests.support.router import FLEET, totals_in
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

REQUESTS = 12


@pytest.mark.parametrize(
    ("flags", "stream", "limit"),
    [
        (["--metrics", *flags_of(Engine(max_num_seqs=2))], False, Limit.CONCURRENCY),
        ([*flags_of(Engine(max_num_seqs=2))], True, Limit.CONCURRENCY),
        (["--metrics", *flags_of(Engine(kv_tokens=1200))], True, Limit.KV_CACHE),
    ],
)
def test_queue_time_is_what_the_engine_recorded_and_its_limit_is_learned(
    router, agent, redis, flags, stream, limit
):
    port = free_port()
    url = f"http://127.0.0.1:{port}/v1"
    command = [*PYTHON, "benchmarks.router.upstreams.batching", "--port", str(port), *flags]
    with Server(command, FROM_THIS_CHECKOUT):
        table = RoutingTable([Target("a", url, MODEL, 60)], RoutingConfig(max_slots=60))
        routing_table.publish(redis, FLEET, table)
        agent.start().tell(StartCommand(replica_id="a", fleet_id=FLEET, fleet_name="chat", slots=60, url=url))
        agent.reaches("ready")

        def ask(name, tokens=50):
            messages = [{"role": "user", "content": f"{name} " + "word" * 450}]
            return router.post(messages=messages, max_tokens=tokens, stream=stream).status_code

        assert ask("first", 2) == 200
        with ThreadPoolExecutor(REQUESTS) as pool:
            assert list(pool.map(ask, ["burst"] * REQUESTS)) == [200] * REQUESTS
        router.stop()
        recorded = [
            job for job in CLIENT.get(f"http://127.0.0.1:{port}/record").json() if job["name"] == "burst"
        ]
        wait_for(
            lambda: (agent.reports()["a"].capacity.slots, agent.reports()["a"].capacity.limit) == (2, limit)
        )

    totals, _ = totals_in(redis)
    inside_s = sum(job["waited_s"] for job in recorded)
    serving_s = sum(job["ended_at"] - job["scheduled_at"] for job in recorded)
    # Two run at once, for a second each, so the six pairs wait 0 to 5 s. Each wait is known only roughly.
    assert totals.queue_s == pytest.approx(30, rel=0.3)
    assert totals.engine_queue_s == pytest.approx(inside_s, abs=0.8 * REQUESTS)
    assert totals.busy_slot_s == pytest.approx(serving_s, abs=0.8 * REQUESTS)
    assert 6 <= totals.late <= 10
    assert (inside_s < 2) == (limit == Limit.KV_CACHE)
    assert ("kv_used_s" in replica_limits.take_engine_counts(redis).get("a", {})) == ("--metrics" in flags)
