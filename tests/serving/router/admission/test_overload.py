"""Callers who are about to leave, callers who have left, and their retries."""

import pytest

from serving.protocol import redis_keys
from tests.serving.router.admission.test_admission import order_served
from tests.support.router import FLEET, totals_in
from tests.support.waiting import wait_for

# It is at risk after 1 s and too late after 2 s. The tests end before its caller would count as patient.
HASTY = {"x-stainless-read-timeout": "2"}
RETRY = {"x-stainless-retry-count": "1"}


@pytest.fixture(autouse=True)
def nobody_outlasts_a_timeout(monkeypatch):
    monkeypatch.setattr("serving.router.admission.patience.OUTLASTED", 1000)


@pytest.fixture
def join(router, queued):
    connections = []

    def send(key="good", headers=()):
        before = queued()
        connections.append(router.send_only(key, headers, place=len(connections)))
        wait_for(lambda: queued() == before + 1)
        return connections

    return send


def lane_length(redis, key, suffix):
    return redis.zcard(f"{redis_keys.LANE}{FLEET} {key} {suffix}")


@pytest.mark.slow
def test_requests_that_would_be_too_late_come_last_and_newest_first(
    join, rotate, stand_in, redis, all_released
):
    join("other", HASTY)
    join("other", HASTY)
    wait_for(lambda: lane_length(redis, "other", "~2") == 2)
    join(headers=RETRY)
    join()
    connections = join()
    [replica] = rotate(stand_in(hang_at=0), slots=1)
    # New requests in order, then the retry, and only then those that are too late.
    assert order_served(replica, connections) == [3, 4, 2, 1, 0]
    all_released()


@pytest.mark.slow
def test_a_keys_deferred_request_keeps_its_turn_against_a_key_with_more_slots(
    router, join, rotate, stand_in, redis
):
    [replica] = rotate(stand_in(hang_at=0), slots=4)
    running = [router.send_only() for _ in range(4)]
    wait_for(lambda: replica.seen["running"] == 4)
    join("five-a-minute", HASTY)
    wait_for(lambda: lane_length(redis, "five-a-minute", "~2"))
    join()
    connections = join("other", RETRY)
    running[0].close()
    assert order_served(replica, connections) == [2, 1, 0]


@pytest.mark.slow
def test_a_deferred_request_gives_way_in_a_full_queue_and_otherwise_waits_for_a_fleet_at_zero(
    router, join, rotate, stand_in, redis
):
    rotate(queue_limit=2)
    join(headers=HASTY)
    older, newer = join(headers=HASTY)
    wait_for(lambda: lane_length(redis, "good", "~2") == 2)
    fresh = router.send_only()
    assert older.getresponse().status == 429
    rotate(stand_in())
    assert [each.getresponse().status for each in (newer, fresh)] == [200, 200]


@pytest.mark.slow
def test_a_flood_does_not_displace_another_keys_only_request(router, join, rotate, stand_in, redis):
    rotate(queue_limit=3)
    join("other", HASTY)
    wait_for(lambda: lane_length(redis, "other", "~2"))
    join()
    connections = join()
    assert router.post().status_code == 429
    rotate(stand_in())
    assert [each.getresponse().status for each in connections] == [200] * 3


@pytest.mark.slow
def test_a_caller_who_gives_up_is_a_failure_and_teaches_the_router_its_patience(join, rotate, redis):
    rotate(queue_target_s=0.01)
    [first] = join()
    wait_for(lambda: totals_in(redis)[1])
    first.close()
    totals, _ = wait_for(lambda: (found := totals_in(redis))[0].errors and found)
    assert (totals.errors, totals.failed, totals.late) == ({"gave_up": 1}, 1, 1)
    join()
    wait_for(lambda: lane_length(redis, "good", "~2"))


@pytest.mark.slow
def test_work_that_was_cut_short_by_a_long_wait_still_counts_whole(router, join, rotate, stand_in, redis):
    [replica] = rotate(stand_in(token_s=0.5), queue_target_s=0.01)
    assert router.post().status_code == 200
    rotate(queue_target_s=0.01)
    [waiting] = join()
    wait_for(lambda: totals_in(redis)[1] == 2)
    rotate(replica, queue_target_s=0.01)
    wait_for(lambda: replica.seen["running"])
    waiting.close()
    router.stop()
    totals, _ = totals_in(redis)
    assert (totals.errors, totals.admitted) == ({"gave_up": 1}, 2)
    assert totals.busy_slot_s + totals.cut_short_s == pytest.approx(2 * totals.latency_s, rel=0.2)


def test_a_caller_who_leaves_without_having_queued_is_no_failure(router, rotate, stand_in, redis):
    [replica] = rotate(stand_in(hang_at=0))
    connection = router.send_only()
    wait_for(lambda: replica.seen["running"])
    connection.close()
    wait_for(lambda: not replica.seen["running"])
    router.stop()
    totals, _ = totals_in(redis)
    assert (totals.errors, totals.failed, totals.cut_short_s) == ({"hung_up": 1}, 0, 0)


def test_the_sdks_retries_are_not_new_demand(router, rotate, redis):
    rotate(queue_limit=0)
    for count in range(3):
        assert router.send_only(headers={"x-stainless-retry-count": count}).getresponse().status == 429
    router.stop()
    totals, arrivals = totals_in(redis)
    assert (arrivals, totals.client_retries, totals.refused) == (1, 2, 3)


@pytest.mark.slow
def test_the_same_body_just_after_a_failure_is_a_retry_on_any_router(start_router, rotate, redis, queued):
    routers = [start_router(), start_router()]
    rotate(queue_limit=1, queue_target_s=0.01)
    first = routers[0].send_only(user="ann")
    wait_for(lambda: totals_in(redis)[1])
    first.close()
    wait_for(lambda: not queued())
    retry = routers[1].send_only(user="ann")
    wait_for(queued)
    # The queue is full, so these fail at once. Only the last repeats its own key's request.
    for key, user in (("good", "bob"), ("other", "bob"), ("good", "cy"), ("good", "bob")):
        assert routers[0].post(key, user=user).status_code == 429
    wait_for(lambda: totals_in(redis)[0].client_retries == 2)
    assert totals_in(redis)[1] == 4
    retry.close()


@pytest.mark.slow
def test_a_load_test_of_one_body_has_no_retries(router, rotate, redis, queued):
    rotate(queue_limit=1)
    waiting = router.send_only()
    wait_for(queued)
    assert [router.post().status_code for _ in range(5)] == [429] * 5
    assert [router.post(user="last").status_code for _ in range(2)] == [429] * 2
    wait_for(lambda: totals_in(redis)[0].client_retries)
    totals, arrivals = totals_in(redis)
    assert (totals.client_retries, arrivals) == (1, 7)
    waiting.close()


def test_a_retry_is_demand_if_its_keys_limits_refused_the_first_try(router, rotate, stand_in, redis):
    [replica] = rotate(stand_in(hang_at=0))
    running = [router.send_only("two-at-a-time") for _ in range(2)]
    wait_for(lambda: replica.seen["running"] == 2)
    assert [router.send_only("two-at-a-time", each).getresponse().status for each in ({}, RETRY)] == [429] * 2
    replica.tell(hang_at=None)
    assert [each.getresponse().status for each in running] == [200] * 2
    assert router.send_only("two-at-a-time", RETRY).getresponse().status == 200
    router.stop()
    assert totals_in(redis)[1] == 3


@pytest.mark.parametrize("stated", ["soon", "nan", "inf", "-1", "0", ""])
def test_headers_that_make_no_sense_are_ignored(router, rotate, stand_in, stated):
    rotate(stand_in())
    headers = {"x-stainless-timeout": stated, "x-stainless-retry-count": stated}
    assert router.send_only(headers=headers).getresponse().status == 200
