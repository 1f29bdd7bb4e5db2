"""Serving while Redis is down, and when it returns."""

import signal

import pytest

from serving.router import rotation
from tests.support.waiting import wait_for


@pytest.fixture
def two_routers(start_router, rotate, stand_in, redis):
    """Each knows of the other, and of one replica with three slots."""
    [replica] = rotate(stand_in(), slots=3)
    routers = [start_router(), start_router()]
    renewed = dict(redis.zrange(rotation.ROUTERS, 0, -1, withscores=True))
    wait_for(lambda: all(redis.zscore(rotation.ROUTERS, name) > at + 0.5 for name, at in renewed.items()))
    replica.tell(hang_at=0)
    return routers, replica


@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_each_router_admits_its_share_and_registers_it_before_admitting_more(
    two_routers, redis_server, held, queued, all_given_back, outage
):
    routers, replica = two_routers
    redis_server.stop() if outage == "killed" else redis_server.send(signal.SIGSTOP)
    connections = [router.send_only() for router in routers for _ in range(4)]
    wait_for(lambda: replica.seen["running"] == 4)
    redis_server.start() if outage == "killed" else redis_server.send(signal.SIGCONT)
    wait_for(lambda: (held(), queued()) == ([4], 4))
    assert replica.seen["requests"] == 4
    replica.tell(hang_at=None)
    assert [connection.getresponse().status for connection in connections] == [200] * 8
    assert replica.seen["peak"] == 4
    all_given_back()


def test_a_replica_that_dies_meanwhile_is_passed_over(router, rotate, stand_in, redis_server):
    dead, _ = rotate(stand_in(), stand_in())
    router.served_by()
    redis_server.stop()
    dead.kill()
    assert {router.served_by(key="five-a-minute") for _ in range(8)} == {"r1"}


def test_holds_waiters_and_the_rotation_return_to_a_redis_that_restarted_empty(
    router, rotate, stand_in, redis_server, held, queued, all_given_back
):
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    connections = [router.send_only("two-at-a-time"), router.send_only("two-at-a-time")]
    wait_for(lambda: (held(), queued()) == ([1], 1))
    redis_server.stop()
    redis_server.start()
    assert not rotation.counts_are_whole(redis_server.client)
    wait_for(lambda: rotation.counts_are_whole(redis_server.client))
    assert (held(), queued(), router.post("two-at-a-time").status_code) == ([1], 1, 429)
    replica.tell(hang_at=None)
    assert [connection.getresponse().status for connection in connections] == [200, 200]
    all_given_back()


def test_a_router_that_redis_has_forgotten_registers_again(router, rotate, stand_in, redis, held):
    rotate(stand_in(hang_at=0))
    connection = router.send_only()
    wait_for(lambda: held() == [1])
    redis.flushall()
    wait_for(lambda: held() == [1])
    connection.close()
