from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.fleets.samples import KEPT_FOR, summarize, take_samples
from serving.router.meter import BUSY, METER

HOUR = timedelta(hours=1)


@pytest.fixture
def ago(monkeypatch):
    now = timezone.now()
    monkeypatch.setattr(timezone, "now", lambda: now)
    return lambda seconds: now - timedelta(seconds=seconds)


def empty_sample(fleet, at):
    return fleet.samples.create(started_at=at, ended_at=at, busy_slot_s=0, ready_slot_s=0, queue_times={})


def test_utilization_is_busy_over_ready_slot_seconds(fleet, redis, ago):
    empty_sample(fleet, ago(10))
    for ready_s, left_s in ((60, None), (4, None), (60, 4), (60, 30)):
        fleet.replicas.create(ready_at=ago(ready_s), left_at=left_s and ago(left_s))
    fleet.replicas.create()
    redis.hset(METER + fleet.id, mapping={BUSY: 40_000_000, "5": 9, "700": 1})
    take_samples(redis)
    summary = summarize(fleet, HOUR)
    assert summary.utilization == 40 / ((10 + 4 + 6) * fleet.slots)
    assert (summary.requests, summary.queue_p50_ms, summary.queue_p99_ms) == (10, 5, 700)


def test_silence_is_a_gap_and_not_a_zero(fleet, redis, ago):
    assert summarize(fleet, HOUR).requests is None
    empty_sample(fleet, ago(600))
    fleet.replicas.create(ready_at=ago(900))
    take_samples(redis)
    assert summarize(fleet, HOUR).utilization is None


def test_old_samples_expire(fleet, redis):
    old = empty_sample(fleet, timezone.now() - KEPT_FOR - HOUR)
    take_samples(redis)
    assert fleet.samples.get() != old
