import threading

import pytest
from django.db import OperationalError, connection

from fleetops.beat import Beat, app
from fleetops.fleets import tasks
from fleetops.fleets.controller import heartbeat
from fleetops.fleets.controller.locks import try_lock
from fleetops.schedule import PERIODS_S, RECONCILE
from serving.protocol import redis_keys


def test_nobody_else_works_during_a_turn_and_a_failed_one_is_given_up(committing):
    done = []

    def try_elsewhere():
        try_lock("control", lambda: done.append("other"), wait_s=0, silence_s=60)
        connection.close()

    def work():
        (other := threading.Thread(target=try_elsewhere)).start()
        other.join()
        done.append("own")
        raise OperationalError("The database has gone.")

    try_lock("control", work, wait_s=0, silence_s=60)
    try_elsewhere()
    assert done == ["own", "other"]


@pytest.mark.parametrize("chore", [tasks.sample, tasks.expire])
@pytest.mark.parametrize(("period_s", "is_followed"), [(0, True), (3600, False)])
def test_a_chore_that_outlasts_a_steps_period_is_followed_by_a_step(
    committing, redis, monkeypatch, chore, period_s, is_followed
):
    monkeypatch.setitem(PERIODS_S, RECONCILE, period_s)
    chore()
    assert (heartbeat.read(redis) is not None) == is_followed


def test_one_beat_sends_until_its_lease_ends_or_the_clock_is_stepped_back(redis, monkeypatch):
    sent = []
    monkeypatch.setattr(Beat, "apply_entry", lambda beat, entry: sent.append(beat))
    first, second = Beat(app), Beat(app)
    first.tick()
    second.tick()
    assert set(sent) == {first}
    redis.expire(redis_keys.BEAT_LEASE, 3600)
    second.tick()
    assert sent[-1] is second
