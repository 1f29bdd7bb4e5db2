import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from serving.router import rotation
from serving.router.meter import percentile_ms, take_reading
from tests.support.waiting import wait_for

HOLD_AND_DIE = """
import asyncio, os, sys
from serving.router.dispatch import open_dispatcher
from serving.router.ledger import Limits

async def hold():
    async with open_dispatcher(sys.argv[1], Limits(lease_s=4)) as router, router.ledger.slot("f1", 0):
        os._exit(0)

asyncio.run(hold())
"""


def held(redis, count=1):
    return list(rotation.in_flight(redis, [f"r{n}" for n in range(count)]).values())


def test_a_request_goes_to_the_replica_with_least_in_flight(router, rotate, stand_in, redis):
    busy, idle = stand_in(hang_at=0), stand_in()
    rotate(busy)
    holder = router.send_only()
    wait_for(lambda: held(redis) == [1])
    rotate(busy, idle)
    for _ in range(6):
        assert router.post().headers["X-Fleetops-Replica"] == "r1"
        wait_for(lambda: held(redis, 2) == [1, 0])
    holder.close()


def test_idle_replicas_take_turns(router, rotate, stand_in):
    rotate(stand_in(), stand_in())
    assert {router.post().headers["X-Fleetops-Replica"] for _ in range(4)} == {"r0", "r1"}


def test_slots_hold_across_routers(start_router, rotate, stand_in):
    [replica] = rotate(stand_in(token_s=0.01), slots=2)
    routers = [start_router() for _ in range(4)]
    with ThreadPoolExecutor(40) as pool:
        statuses = list(pool.map(lambda n: routers[n % 4].post().status_code, range(40)))
    assert (statuses, replica.seen["peak"]) == ([200] * 40, 2)


def test_the_queue_is_served_in_order_across_routers(start_router, rotate, stand_in, redis):
    replica, routers, connections = stand_in(hang_at=0), [start_router(), start_router()], []
    for place in range(4):
        connections.append(routers[place % 2].send_only(place=place))
        wait_for(lambda: rotation.queued(redis, "f1") == len(connections))
    rotate(replica, slots=1)
    for place, connection in enumerate(connections):
        wait_for(lambda place=place: replica.seen["requests"] == place + 1)
        assert replica.seen["body"]["place"] == place
        connection.close()


def test_clients_that_hang_up_leave_the_queue_and_stop_their_generation(router, rotate, stand_in, redis):
    [replica] = rotate(stand_in(hang_at=1), slots=2)
    running = [router.send_only(stream=True), router.send_only()]
    wait_for(lambda: replica.seen["running"] == 2)
    waiting = [router.send_only() for _ in range(10)]
    wait_for(lambda: rotation.queued(redis, "f1") == 10)
    for connection in waiting:
        connection.close()
    wait_for(lambda: rotation.queued(redis, "f1") == 0)
    for connection in running:
        connection.close()
    wait_for(lambda: held(redis) == [0] and replica.seen["running"] == 0)
    assert replica.seen["requests"] == 2


def test_a_full_queue_gives_429(start_router, redis):
    router = start_router(queue_length=1)
    waiting = router.send_only()
    wait_for(lambda: rotation.queued(redis, "f1") == 1)
    refused = router.post()
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
    waiting.close()


def test_an_expired_wait_gives_503(start_router, redis):
    refused = start_router(wait_s=0.1).post()
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "queue_timeout")
    wait_for(lambda: rotation.queued(redis, "f1") == 0)


def test_the_slots_of_a_router_that_died_come_back(router, rotate, stand_in, redis_server):
    rotate(stand_in(), slots=1)

    subprocess.run([sys.executable, "-c", HOLD_AND_DIE, redis_server.url], check=True)
    assert held(redis_server.client) == [1]
    assert router.post().status_code == 200


def test_holds_and_waiters_return_to_a_redis_that_restarted_empty(router, rotate, stand_in, redis_server):
    redis = redis_server.client
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    connections = [router.send_only(), router.send_only()]
    wait_for(lambda: (held(redis), rotation.queued(redis, "f1")) == ([1], 1))
    redis_server.stop()
    redis_server.start()
    wait_for(lambda: (held(redis), rotation.queued(redis, "f1")) == ([1], 1))
    rotate(replica, slots=1)
    replica.tell(hang_at=None)
    assert [connection.getresponse().status for connection in connections] == [200, 200]


def test_the_meter_counts_each_request_once_and_the_time_that_slots_were_busy(
    router, rotate, stand_in, redis
):
    rotate(stand_in(token_s=0.05))
    started = time.monotonic()
    for _ in range(3):
        router.post(max_tokens=2)
    router.stop()
    reading = take_reading(redis, "f1")
    assert sum(reading.queue_times.values()) == 3
    assert 3 * 2 * 0.05 <= reading.busy_slot_s <= time.monotonic() - started
    assert take_reading(redis, "f1").queue_times == {}


def test_a_percentile_is_the_bound_of_its_bucket():
    queue_times = {"1000": 1, "5": 98, "20": 1}
    assert [percentile_ms(queue_times, percent) for percent in (50, 99, 100)] == [5, 20, 1000]
    assert percentile_ms({}, 50) is None
