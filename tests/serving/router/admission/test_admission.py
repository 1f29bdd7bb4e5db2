import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from serving.router import client_connection
from serving.router.client_connection import BodyBudget
from tests.support.http import HELLO, send_only
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_slot_limits_apply_across_routers(start_router, rotate, stand_in, all_released):
    [replica] = rotate(stand_in(token_s=0.01), slots=2)
    routers = [start_router() for _ in range(4)]
    with ThreadPoolExecutor(40) as pool:
        statuses = list(pool.map(lambda n: routers[n % 4].post().status_code, range(40)))
    assert (statuses, replica.seen["peak"]) == ([200] * 40, 2)
    all_released()


def queue_up(routers, queued, keys):
    connections = []
    for place, key in enumerate(keys):
        before = queued()
        connections.append(routers[place % len(routers)].send_only(key, place=place))
        wait_for(lambda before=before: queued() == before + 1)
    return connections


def order_served(replica, connections):
    """Of requests that hang, on one free slot."""
    order = []
    while len(order) < len(connections):
        wait_for(lambda: replica.seen["body"].get("place") not in (None, *order))
        order.append(replica.seen["body"]["place"])
        connections[order[-1]].close()
    return order


def test_a_keys_requests_are_served_in_order_across_routers(start_router, rotate, stand_in, queued):
    connections = queue_up([start_router(), start_router()], queued, ["good"] * 4)
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    assert order_served(replica, connections) == [0, 1, 2, 3]


@pytest.mark.slow
def test_keys_take_turns_however_many_one_has_queued(start_router, rotate, stand_in, queued):
    connections = queue_up([start_router(), start_router()], queued, ["good"] * 4 + ["other"] * 2)
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    assert order_served(replica, connections) == [0, 4, 1, 5, 2, 3]


def test_a_free_slot_goes_to_the_key_with_the_fewest_in_flight(router, rotate, stand_in, queued):
    replica = stand_in(hang_at=0)
    rotate(replica, slots=2)
    running = [router.send_only(), router.send_only()]
    wait_for(lambda: replica.seen["running"] == 2)
    connections = queue_up([router], queued, ["good", "other", "other"])
    running[0].close()
    assert order_served(replica, connections) == [1, 2, 0]


def test_a_full_queue_refuses_the_flood_and_makes_room_for_another_key(router, rotate, stand_in, queued):
    rotate(queue_limit=3)
    flood = queue_up([router], queued, ["good"] * 3)
    refused = router.post()
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    assert refused.headers["Retry-After"] == "5"
    other = router.send_only("other")
    assert flood[-1].getresponse().status == 429
    rotate(stand_in())
    assert [each.getresponse().status for each in (other, *flood[:-1])] == [200] * 3


def test_an_expired_wait_gives_503(router, rotate, all_released):
    rotate(max_wait_s=0.1)
    wait_for(lambda: router.post(model="other").status_code == 404)
    refused = router.post()
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "queue_timeout")
    assert refused.headers["Retry-After"] == "5"
    all_released()


def test_nobody_waits_for_a_fleet_that_is_down(router, rotate):
    rotate(down=True)
    assert router.post().json()["error"]["code"] == "no_healthy_replica"


def test_aborted_streams_give_their_slots_back_and_stop_generating(router, rotate, stand_in, all_released):
    silent, begun = rotate(stand_in(hang_at=0), stand_in(hang_at=1), slots=10)
    connections = [router.send_only(stream=n % 5 != 0) for n in range(20)]
    wait_for(lambda: silent.seen["running"] == begun.seen["running"] == 10)
    for connection in connections:
        connection.close()
    all_released()
    wait_for(lambda: silent.seen["running"] == begun.seen["running"] == 0)


def test_callers_who_leave_the_queue_never_run(router, rotate, stand_in, queued, all_released):
    connections = [router.send_only() for _ in range(50)]
    wait_for(lambda: queued() == 50)
    for connection in connections:
        connection.close()
    all_released()
    [replica] = rotate(stand_in())
    assert (router.post().status_code, replica.seen["requests"]) == (200, 1)


@pytest.mark.slow
def test_no_count_is_left_after_clients_come_and_go_at_random(start_router, rotate, stand_in, all_released):
    rotate(
        stand_in(token_s=0.002), stand_in(token_s=0.002, status=500, spares_bytes=150), slots=2, queue_limit=4
    )
    routers = [start_router() for _ in range(3)]

    def client(seed):
        chance = random.Random(seed)
        for _ in range(25):
            key = chance.choice(["good", "other", "two-at-a-time", "hundred-tokens"])
            body = {
                "stream": chance.random() < 0.5,
                "max_tokens": chance.randint(1, 20),
                "user": "u" * chance.randint(0, 80),
            }
            connection = chance.choice(routers).send_only(key, **body)
            if chance.random() < 0.6:
                assert connection.getresponse().status in (200, 429)
            connection.close()

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(client, range(12)))
    all_released()


@pytest.mark.slow
def test_the_slots_of_a_killed_router_come_back(
    router, rotate, stand_in, redis_server, in_flight, queued, all_released
):
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    command = [sys.executable, "-m", "tests.support.router", redis_server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as doomed:
        try:
            url = doomed.stdout.readline().strip() + "/v1/chat/completions"
            connections = [
                send_only(url, {"model": "chat", "messages": HELLO}, "two-at-a-time") for _ in range(2)
            ]
            wait_for(lambda: (in_flight(), queued()) == ([1], 1))
        finally:
            doomed.kill()
    replica.tell(hang_at=None)
    assert [router.post(key).status_code for key in ("good", "two-at-a-time")] == [200, 200]
    all_released()
    for connection in connections:
        connection.close()


@pytest.mark.slow
def test_a_client_that_stops_reading_loses_its_slot(
    router, rotate, stand_in, monkeypatch, in_flight, all_released
):
    monkeypatch.setattr(client_connection, "STALLED_CLIENT_S", 1)
    [replica] = rotate(stand_in(separator="." * 100_000))
    connection = router.send_only(stream=True, max_tokens=100_000)
    wait_for(lambda: in_flight() == [1])
    all_released()
    wait_for(lambda: replica.seen["running"] == 0)
    connection.close()


@pytest.mark.parametrize("ending", ["answered", "hung up"])
def test_bodies_have_a_budget_that_one_key_cannot_use_up(start_router, rotate, stand_in, queued, ending):
    router = start_router(budget=BodyBudget(80_000))
    large = {"user": "u" * 30_000}
    waiting = [router.send_only(**large) for _ in range(2)]
    wait_for(lambda: queued() == 2)
    refused = router.post(**large)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "5")
    assert router.post(user="u" * 12_000).status_code == 429
    waiting.append(router.send_only("other", user="u" * 9_900 if ending == "answered" else ""))
    wait_for(lambda: queued() == 3)
    if ending == "hung up":
        for connection in waiting:
            connection.close()
        wait_for(lambda: queued() == 0)
    rotate(stand_in())
    wait_for(lambda: router.post(user="u" * 69_000).status_code == 200)
