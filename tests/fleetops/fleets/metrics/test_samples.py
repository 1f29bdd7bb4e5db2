from datetime import timedelta

import msgspec
import pytest
from django.utils import timezone

from fleetops.fleets.metrics import arrivals, retention, rollups
from fleetops.fleets.metrics.samples import take_samples
from fleetops.fleets.models import Fleet
from fleetops.fleets.status import recent_traffic
from serving.protocol import redis_keys
from serving.router.metrics.meter import SAMPLE_SIZE, FleetReading, MeterReading, RequestCounts, RequestSample

HOUR = timedelta(hours=1)


@pytest.fixture
def ago(monkeypatch):
    now = timezone.now()
    monkeypatch.setattr(timezone, "now", lambda: now)
    return lambda seconds: now - timedelta(seconds=seconds)


def push_reading(redis, fleet, since, until, **counted):
    redis.rpush(
        redis_keys.METER_READINGS,
        msgspec.json.encode(MeterReading(since, until, {fleet.id: FleetReading(**counted)})),
    )


def empty_sample(fleet, at):
    return fleet.samples.create(started_at=at, ended_at=at, busy_slot_s=0, ready_slot_s=0, queue_times={})


def test_utilization_is_busy_over_ready_slot_seconds(fleet, redis, ago):
    empty_sample(fleet, ago(10))
    for ready_s, left_s in ((60, None), (4, None), (60, 4), (60, 30)):
        fleet.replicas.create(ready_at=ago(ready_s), left_at=left_s and ago(left_s))
    first = fleet.replicas.order_by("ordered_at", "ready_at", "-left_at").filter(left_at=None).first().id
    fleet.replicas.create()
    for counts in (
        {first: RequestCounts(busy_slot_s=30, queue_times={"5": 4}, latencies={"9": 4}, completion_tokens=8)},
        {
            first: RequestCounts(busy_slot_s=10, queue_times={"5": 5}, latencies={"9": 5}),
            "": RequestCounts(queue_times={"700": 1}, errors={"hung_up": 1}),
        },
    ):
        push_reading(redis, fleet, ago(2).timestamp(), ago(1).timestamp(), replicas=counts)
    take_samples(redis)
    summary = recent_traffic(fleet, 3600)
    assert summary["utilization"] == 40 / ((10 + 4 + 6) * fleet.slots)
    assert (summary["requests"], summary["queue_p50_ms"], summary["queue_p99_ms"]) == (10, 5, 700)
    assert (summary["errors"], summary["completion_tokens"]) == ({"hung_up": 1}, 8)
    own = {
        "busy_slot_s": 40,
        "ready_slot_s": 10 * fleet.slots,
        "queue_times": {"5": 9},
        "latencies": {"9": 9},
        "completion_tokens": 8,
    }
    assert fleet.samples.latest("ended_at").by_replica[first] == own


def test_a_missing_sample_is_a_gap_and_not_a_zero(fleet, redis, ago):
    assert recent_traffic(fleet, 3600)["requests"] is None
    empty_sample(fleet, ago(600))
    fleet.replicas.create(ready_at=ago(900))
    take_samples(redis)
    assert recent_traffic(fleet, 3600)["utilization"] is None


def test_time_in_which_no_router_counted_is_a_gap_and_an_idle_router_is_a_zero(fleet, redis, ago):
    empty_sample(fleet, ago(5))
    take_samples(redis)
    assert rollups.all_time([fleet.id])[fleet.id].heard_s == 0
    assert recent_traffic(fleet, 1)["requests"] is None
    fleet.samples.all().delete()
    empty_sample(fleet, ago(5))
    push_reading(redis, fleet, ago(2).timestamp(), ago(1).timestamp())
    take_samples(redis)
    total = rollups.all_time([fleet.id])[fleet.id]
    assert (total.heard_s, total.requests, total.is_gap) == (5, 0, False)


def test_delayed_readings_are_stored_at_their_own_time(fleet, redis, ago):
    Fleet.objects.update(created_at=ago(3600))
    empty_sample(fleet, ago(600))
    for age_s, requests in ((500, 3), (200, 4)):
        at = ago(age_s).timestamp()
        push_reading(redis, fleet, at - 1, at, replicas={"": RequestCounts(queue_times={"5": requests})})
    take_samples(redis)
    steps = rollups.totals_by_step(
        fleet.id, [ago(s).timestamp() for s in (550, 450, 250, 150, 0)], rollups.SAMPLES
    )
    assert [None if each.is_gap else each.requests for each in steps] == [3, None, 4, None]


def test_a_late_reading_turns_a_gap_into_measured_time(fleet, redis, ago):
    Fleet.objects.update(created_at=ago(3600))
    fleet.samples.create(
        started_at=ago(105), ended_at=ago(95), heard=False, busy_slot_s=0, ready_slot_s=80, queue_times={}
    )
    empty_sample(fleet, ago(0))
    rollups.roll_up()
    for _ in range(2):
        push_reading(
            redis,
            fleet,
            ago(101).timestamp(),
            ago(100).timestamp(),
            replicas={"": RequestCounts(busy_slot_s=10)},
        )
        take_samples(redis)
    [sampled] = rollups.totals_by_step(fleet.id, [ago(200).timestamp(), ago(0).timestamp()], rollups.SAMPLES)
    for each in (sampled, rollups.all_time([fleet.id])[fleet.id]):
        assert (each.heard_s, each.heard_slot_s, each.busy_slot_s) == (10, 80, 20)


def test_only_arrivals_that_got_no_slot_are_unplaced(fleet, redis):
    now = timezone.now().timestamp()
    push_reading(redis, fleet, now - 1, now, arrivals={int(now): 7}, placed=5)
    take_samples(redis)
    assert rollups.all_time([fleet.id])[fleet.id].unplaced == 2


def test_traffic_keeps_each_seconds_arrivals_its_gaps_and_a_bounded_sample(fleet, redis):
    start = (int(timezone.now().timestamp()) // arrivals.BLOCK_S - 1) * arrivals.BLOCK_S
    Fleet.objects.update(created_at=timezone.now() - HOUR)
    for lots in (range(0, 1000, 2), range(1, 1000, 2)):
        services = [RequestSample(lot / 1000, start, 1000, lot, 20, 5000, 3) for lot in lots]
        push_reading(
            redis, fleet, start - 1, start + 2, arrivals={start - 1: 1, start: 300}, services=services
        )
        take_samples(redis)
    [(_, before), (started_at, block)] = arrivals.blocks(fleet, timezone.now() - HOUR, timezone.now())
    assert (started_at.timestamp(), before.arrivals[-2:], block.arrivals[:4]) == (
        start,
        [None, 2],
        [600, 0, 0, None],
    )
    assert [service.completion_tokens for service in block.services] == list(range(SAMPLE_SIZE))
    assert max(len(row.packed) for row in fleet.traffic.all()) < 4000


def test_traffic_is_kept_for_35_cycles(fleet):
    Fleet.objects.update(cycle_s=timedelta(weeks=1).total_seconds())
    _, kept = (fleet.traffic.create(started_at=timezone.now() - timedelta(weeks=weeks)) for weeks in (36, 34))
    retention.expire()
    assert fleet.traffic.get() == kept
