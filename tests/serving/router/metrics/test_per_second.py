"""What the autoscaler is told of a request, and when: it must not wait for the request to end."""

from collections import Counter

import pytest

from serving.protocol import redis_keys
from serving.protocol.redis_clients import shared_time
from serving.router.metrics import per_second
from tests.support.router import FLEET, readings_in
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

EVENTS = ("arrived", "admitted", "late", "answered")


@pytest.fixture
def totals(redis):
    """Sums the per-second counts by their names in Redis, which hosts of other versions share."""
    seconds = {}

    def read():
        seconds.update({key: redis.hgetall(key) for key in redis.keys(redis_keys.COUNTS_BY_SECOND + "*")})
        sums = Counter()
        for amounts in seconds.values():
            sums.update({label.removeprefix(f"{FLEET} "): float(each) for label, each in amounts.items()})
        return sums

    return read


@pytest.fixture
def expect(totals):
    def check(**wanted):
        """Waits for exactly these counts, and checks that the next flush leaves them so."""

        def events():
            return {name: count for name, count in totals().items() if name in EVENTS and count}

        wait_for(lambda: events() == wanted)
        flushes = totals()["routers "]
        wait_for(lambda: totals()["routers "] > flushes)
        assert events() == wanted

    return check


def test_each_event_is_counted_as_it_happens(router, rotate, stand_in, redis, totals, expect):
    rotate(queue_target_s=0.01)
    client = router.send_only()
    expect(arrived=1)
    [replica] = rotate(stand_in(hang_at=0), queue_target_s=0.01)
    expect(arrived=1, admitted=1, late=1)
    assert wait_for(lambda: totals()["busy_slot_s"]) > 0
    assert totals()["service_s"] == 0

    replica.tell(hang_at=None)
    assert client.getresponse().status == 200
    expect(arrived=1, admitted=1, late=1, answered=1)
    sums = totals()
    assert sums["service_s"] == pytest.approx(sums["busy_slot_s"])
    assert sums["service_squares"] == pytest.approx(sums["service_s"] ** 2)
    fleets = [reading.fleets[FLEET] for reading in readings_in(redis) if FLEET in reading.fleets]
    assert sum(counts.late for fleet in fleets for counts in fleet.replicas.values()) == 1


@pytest.mark.parametrize(
    ("target_s", "give_up_s", "then"),
    [(600, 600, {}), (0.01, 600, {"arrived": 1, "late": 1}), (600, 0.01, {"arrived": 1, "late": 1})],
)
def test_a_client_that_leaves_the_queue_counts_only_if_it_has_waited(
    router, rotate, expect, monkeypatch, target_s, give_up_s, then
):
    monkeypatch.setattr("serving.router.handler.GIVE_UP_S", give_up_s)
    rotate(queue_target_s=target_s)
    client = router.send_only()
    expect(arrived=1)
    client.close()
    expect(**then)


@pytest.mark.parametrize("config", [{"queue_limit": 0}, {"down": True}, {"max_wait_s": 0.1}])
def test_a_request_that_the_fleet_refuses_is_late(router, rotate, expect, config):
    rotate(queue_target_s=600, **config)
    assert router.post().status_code in (429, 503)
    expect(arrived=1, late=1)


def test_malformed_requests_and_those_over_a_keys_limits_are_not_demand(router, rotate, stand_in, expect):
    rotate(stand_in(), queue_target_s=600)
    assert [router.post("five-a-minute").status_code for _ in range(6)] == [200] * 5 + [429]
    assert router.post(stream="yes").status_code == 400
    expect(arrived=5, admitted=5, answered=5)


def test_each_attempt_of_a_retried_request_counts_but_it_is_late_once(router, rotate, stand_in, expect):
    rotate(queue_target_s=0.01)
    client = router.send_only()
    expect(arrived=1)
    [replica] = rotate(stand_in(status=500), queue_target_s=0.01)
    assert client.getresponse().status == 502
    attempts = replica.seen["requests"]
    assert attempts > 1
    expect(arrived=1, admitted=attempts, late=1, answered=attempts)


def test_seconds_are_summed_and_a_long_gap_is_not_taken_for_idleness(redis):
    now = int(shared_time(redis))
    for age_s, arrived in ((20, 1), (18, 2), (5, 4), (0, 8)):
        amounts = {"routers ": 1, f"{FLEET} arrived": arrived}
        redis.hset(f"{redis_keys.COUNTS_BY_SECOND}{now - age_s}", mapping=amounts)
    assert per_second.read(redis, now - 21, now) == (now - 5, 1 + 2 + 1, {FLEET: {"arrived": 7}})
