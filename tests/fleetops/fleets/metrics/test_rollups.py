import random
from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from fleetops.fleets.metrics import retention, rollups
from fleetops.fleets.metrics.key_usage import pack, unpack
from fleetops.fleets.models import DAY_S, Sample
from fleetops.record.models import Entry
from serving.router.metrics.meter import KeyUsage, percentile_ms
from tests.support.records import add_traffic

MIDNIGHT = datetime(2025, 3, 1, tzinfo=UTC)


def sample(fleet, at, **counted):
    times = {"started_at": at - timedelta(seconds=5), "ended_at": at}
    return Sample(fleet=fleet, **times, **{"busy_slot_s": 0, "ready_slot_s": 0, "queue_times": {}} | counted)


def total(fleet, since, until, coarsest_s):
    return rollups.totals_by_step(fleet.id, [since, until], coarsest_s)[0]


@pytest.mark.slow
def test_any_period_sums_the_same_from_samples_and_from_each_rollup(fleet, make_fleet):
    rng, other, start = random.Random(1), make_fleet("other"), MIDNIGHT.timestamp()
    for _ in range(3):
        Sample.objects.bulk_create(
            sample(
                rng.choice([fleet, other]),
                MIDNIGHT + timedelta(seconds=rng.randrange(3 * DAY_S // 30) * 30),
                queue_times={rng.choice(["1", "20", "700"]): rng.randrange(1, 99)},
                by_key=pack({rng.choice("ab"): KeyUsage(rng.randrange(1, 99))}),
            )
            for _ in range(300)
        )
        rollups.roll_up()
        rollups.roll_up()
    for _ in range(20):
        since, until = sorted(start + rng.randrange(3 * DAY_S // 30) * 30 for _ in range(2))
        exact = [*rollups.samples_in([fleet.id], since, until)]
        for step_s in (rollups.SAMPLES, *rollups.STEPS_S):
            assert total(fleet, since, until, step_s).requests == sum(
                sum(each.queue_times.values()) for each in exact
            )
            uses = [each for *_, each in rollups.usage_slices([fleet.id], since, until, step_s)]
            assert sum(each["a"].requests for each in uses if "a" in each) == sum(
                unpack(each.by_key).get("a", KeyUsage()).requests for each in exact
            )
    assert rollups.all_time([fleet.id])[fleet.id] == total(fleet, start, start + 3 * DAY_S, rollups.SAMPLES)


def test_a_days_percentile_comes_from_its_merged_histogram(fleet):
    # The mean of the hours' medians would be 5 s.
    sample(fleet, MIDNIGHT + timedelta(hours=1), queue_times={"10": 990}).save()
    sample(fleet, MIDNIGHT + timedelta(hours=2), queue_times={"10000": 11}).save()
    rollups.roll_up()
    day = total(fleet, MIDNIGHT.timestamp(), MIDNIGHT.timestamp() + DAY_S, DAY_S).queue_times
    assert [percentile_ms(day, percent) for percent in (50, 95, 99)] == [10, 10, 10_000]


@pytest.mark.parametrize(
    ("age_days", "steps_left"),
    [(1, [0, 60, 600, 3600]), (3, [60, 600, 3600]), (8, [600, 3600]), (36, [3600]), (93, []), (4000, [])],
)
def test_each_step_expires_on_schedule_and_the_days_and_the_record_never(fleet, age_days, steps_left):
    then, entries = timezone.now() - timedelta(days=age_days), Entry.objects.count()
    add_traffic(fleet, minutes=1, until=then)
    requests = rollups.all_time([fleet.id])[fleet.id].requests
    retention.expire()
    finer = fleet.rollups.exclude(step_s__in=[rollups.ALL_TIME, DAY_S]).values_list("step_s", flat=True)
    assert [0] * fleet.samples.exists() + sorted(set(finer)) == steps_left
    assert retention.finest_kept_s(then.timestamp()) == [*steps_left, DAY_S][0]
    midnight = then.timestamp() // DAY_S * DAY_S
    assert total(fleet, midnight - DAY_S, midnight + 2 * DAY_S, DAY_S).requests == requests > 0
    assert Entry.objects.count() == entries


def test_nothing_expires_before_it_is_rolled_up_and_the_count_in_force_stays(fleet):
    long_ago = timezone.now() - timedelta(days=400)
    sample(fleet, long_ago).save()
    _, latest = (fleet.scalings.create(at=long_ago, before=n, after=n + 1, readings={}) for n in range(2))
    retention.expire()
    assert (fleet.samples.count(), fleet.scalings.count()) == (1, 2)
    rollups.roll_up()
    retention.expire()
    assert (fleet.samples.count(), [*fleet.scalings.all()]) == (0, [latest])
    assert rollups.all_time([fleet.id])[fleet.id].scalings == 2
