"""Serving while Redis is down, and when it returns."""

import signal
import subprocess
import sys

import pytest

from serving.protocol import redis_keys, routing_table
from serving.protocol.redis_clients import TIMEOUT_S, shared_time
from tests.support.http import HELLO, send_only
from tests.support.waiting import wait_for


@pytest.fixture
def two_routers(start_router, rotate, stand_in, redis):
    """Each knows of the other, and of one replica with three slots."""
    [replica] = rotate(stand_in(), slots=3)
    routers = [start_router(), start_router()]
    renewed = dict(redis.zrange(redis_keys.ROUTERS, 0, -1, withscores=True))
    wait_for(lambda: all(redis.zscore(redis_keys.ROUTERS, name) > at + 0.5 for name, at in renewed.items()))
    replica.tell(hang_at=0)
    return routers, replica


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_each_router_admits_its_share_and_registers_it_before_admitting_more(
    two_routers, redis_server, in_flight, queued, all_released, outage
):
    routers, replica = two_routers
    redis_server.stop() if outage == "killed" else redis_server.send(signal.SIGSTOP)
    connections = [router.send_only() for router in routers for _ in range(4)]
    wait_for(lambda: replica.seen["running"] == 4)
    redis_server.start() if outage == "killed" else redis_server.send(signal.SIGCONT)
    wait_for(lambda: (in_flight(), queued()) == ([4], 4))
    assert replica.seen["requests"] == 4
    replica.tell(hang_at=None)
    assert [connection.getresponse().status for connection in connections] == [200] * 8
    assert replica.seen["peak"] == 4
    all_released()


def test_a_replica_that_dies_meanwhile_is_skipped(router, rotate, stand_in, redis_server):
    dead, _ = rotate(stand_in(), stand_in())
    router.served_by()
    redis_server.stop()
    dead.kill()
    assert {router.served_by(key="five-a-minute") for _ in range(8)} == {"r1"}


@pytest.mark.slow
def test_slots_waiting_requests_and_routing_tables_return_to_a_redis_that_restarted_empty(
    router, rotate, stand_in, redis_server, in_flight, queued, all_released
):
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    connections = [router.send_only("two-at-a-time"), router.send_only("two-at-a-time")]
    wait_for(lambda: (in_flight(), queued()) == ([1], 1))
    redis_server.stop()
    redis_server.start()
    assert not routing_table.counts_are_complete(redis_server.client)
    wait_for(lambda: routing_table.counts_are_complete(redis_server.client))
    assert (in_flight(), queued(), router.post("two-at-a-time").status_code) == ([1], 1, 429)
    replica.tell(hang_at=None)
    assert [connection.getresponse().status for connection in connections] == [200, 200]
    all_released()


@pytest.mark.slow
def test_a_router_that_was_stalled_does_not_take_it_for_an_outage(
    rotate, stand_in, redis_server, in_flight, queued, redis
):
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    command = [sys.executable, "-m", "tests.support.router", redis_server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip() + "/v1/chat/completions"
            connections = [send_only(url, {"model": "chat", "messages": HELLO}, "good") for _ in range(2)]
            wait_for(lambda: (in_flight(), queued()) == ([1], 1))
            process.send_signal(signal.SIGSTOP)
            wait_for(
                lambda: (
                    redis.time()[0] > float(redis.hget(redis_keys.ADMISSION_STATE, "called_at")) + TIMEOUT_S
                )
            )
            process.send_signal(signal.SIGCONT)
            replica.tell(hang_at=None)
            assert [each.getresponse().status for each in connections] == [200, 200]
        finally:
            process.kill()
        assert "without Redis" not in process.stderr.read()


def test_a_router_that_redis_has_forgotten_registers_again(router, rotate, stand_in, redis, in_flight):
    rotate(stand_in(hang_at=0))
    connection = router.send_only()
    wait_for(lambda: in_flight() == [1])
    redis.flushall()
    wait_for(lambda: in_flight() == [1])
    connection.close()


@pytest.mark.slow
def test_a_lease_and_a_flag_expire_though_the_clock_was_stepped_back(router, redis):
    before_the_step = shared_time(redis) + 3600
    with redis.pipeline() as together:
        together.zadd(redis_keys.ROUTERS, {"dead": before_the_step + 1})
        together.zadd(redis_keys.REPLICA_FLAGS, {"unreachable r0": before_the_step + 1})
        together.hset(redis_keys.ADMISSION_STATE, "called_at", before_the_step)
        together.execute()
    wait_for(lambda: (redis.zcard(redis_keys.ROUTERS), redis.zcard(redis_keys.REPLICA_FLAGS)) == (1, 0))
