"""Usage by key adds up wherever it is kept, and storing it costs no more for there being other keys."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from django.db import connection
from django.utils import timezone

from fleetops.fleets.metrics import rollups, unrouted
from fleetops.fleets.metrics.key_usage import OTHER_KEYS, add_usage, pack, unpack
from fleetops.fleets.models import DAY_S, PendingUsage, Sample
from serving.router.metrics.meter import KeyUsage

EVENING = datetime(2025, 3, 1, 22, 1, tzinfo=UTC)


def random_usage(chance, keys):
    return {
        f"fo_{chance.getrandbits(40):010x}": KeyUsage(
            *(1, 0, chance.randrange(2000), chance.randrange(400), chance.randrange(500) / 64, 1),
            errors=chance.choice([{}] * 9 + [{"hung_up": 1}]),
        )
        for _ in range(keys)
    }


@pytest.fixture
def store(fleet, monkeypatch):
    """Stores the same usage for the fleet and as unrouted."""

    def store(now, usage, late_s=0):
        monkeypatch.setattr(timezone, "now", lambda: now)
        at, counts = now - timedelta(seconds=late_s), {"busy_slot_s": 0, "ready_slot_s": 0, "queue_times": {}}
        Sample.objects.create(fleet=fleet, started_at=at, ended_at=at, by_key=pack(usage), **counts)
        unrouted.add(at, usage)
        rollups.roll_up()
        return at.timestamp()

    return store


@pytest.mark.parametrize("keys", [0, 1, 7, 8, 300])
def test_packed_usage_comes_back_whole_or_with_the_other_keys_summed(keys):
    usage, others = random_usage(random.Random(keys), keys), KeyUsage()
    assert unpack(pack(usage)) == unpack(msgspec.msgpack.encode(usage)) == usage
    chosen = {key_id: usage[key_id] for key_id in list(usage)[2:5]}
    for key_id in usage.keys() - chosen.keys():
        others.add(usage[key_id])
    assert unpack(pack(usage), [*chosen, "unused"]) == chosen | {OTHER_KEYS: others}


def test_a_key_takes_little_room_in_a_sample():
    assert len(pack(random_usage(random.Random(0), 1000))) < 20 * 1000


@pytest.mark.slow
def test_every_step_has_all_the_usage_at_every_moment(fleet, store):
    chance, now, stored = random.Random(0), EVENING, []
    for _ in range(60):
        now += timedelta(seconds=chance.choice([5, 5, 40, 300, 2000, -90]))
        usage = {
            f"key{n}": KeyUsage(chance.randint(1, 9)) for n in chance.sample(range(20), chance.randrange(12))
        }
        stored.append((store(now, usage, late_s=chance.choice([0, 0, 0, 70, 4000])), usage))
        for step_s in rollups.STEPS_S:
            since = (now.timestamp() // step_s - chance.randrange(3)) * step_s
            until, expected, found, by_key = since + 2 * step_s, Counter(), Counter(), {}
            for at, own in stored:
                if since <= at < until:
                    expected.update({(at // step_s * step_s, id_): use.requests for id_, use in own.items()})
                    add_usage(by_key, own)
            for _, start, own in rollups.usage_slices([fleet.id], since, until, step_s):
                found.update({(start, id_): use.requests for id_, use in own.items()})
            assert found == expected
            assert unrouted.between(since, until) == by_key
    assert now.day > EVENING.day
    assert unrouted.all_time().requests == sum(use.requests for _, own in stored for use in own.values())
    store(now + timedelta(seconds=DAY_S), {})
    assert not PendingUsage.objects.exists()


def test_a_sample_does_not_rewrite_the_keys_of_earlier_minutes(store):
    def count(execute, sql, values, *rest):
        written.extend(len(each) for each in values or () if isinstance(each, bytes | memoryview))
        written.extend(len(each.obj) for each in values or () if type(each).__name__ == "Binary")
        return execute(sql, values, *rest)

    for minutes in (-120, -15, -1):
        store(EVENING + timedelta(minutes=minutes), random_usage(random.Random(minutes), 1000))
    store(EVENING, {})
    written = []
    with connection.execute_wrapper(count):
        store(EVENING + timedelta(seconds=5), {"one": KeyUsage(1)})
    assert 0 < sum(written) < 1000
