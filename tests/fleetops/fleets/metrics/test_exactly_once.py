"""Sends counts from a real meter through a real Redis to the database, with a fault at each step."""

import asyncio
import random
import sqlite3
from contextlib import closing, suppress
from unittest.mock import patch

import msgspec
import pytest
from django.db import DataError, OperationalError, connection
from redis import RedisError

from fleetops.fleets.lifecycle import remove_fleet
from fleetops.fleets.metrics import rollups, unrouted
from fleetops.fleets.metrics.samples import take_samples
from serving.protocol import redis_keys
from serving.protocol.redis_clients import connect_async
from serving.router.metrics import outbox
from serving.router.metrics.meter import NO_KEY, Meter
from tests.support.http import CLIENT


class Killed(BaseException):
    pass


class CountingRouter:
    def __init__(self, runner, redis_url, fleet):
        self._runner, self._fleet, self.redis = runner, fleet, connect_async(redis_url)
        self._meter = Meter(self.redis)

    def refuse_one(self):
        """Counts one refusal for the fleet, and one unrouted refusal."""
        for fleet_id in (self._fleet.id, None):
            self._meter.count_refusal(fleet_id, "key", "bad_request")
        self.flush()

    def flush(self):
        self._runner.run(self._meter.flush())


@pytest.fixture
def routers(redis_server, fleet):
    with asyncio.Runner() as runner:
        made = [CountingRouter(runner, redis_server.url, fleet) for _ in range(2)]
        yield made
        for each in made:
            runner.run(each.redis.aclose())


def stored(fleet):
    """Returns the stored count, on which the samples, the rollups and the unrouted rollups must agree."""
    [count] = {
        sum(errors.get("bad_request", 0) for errors in fleet.samples.values_list("errors", flat=True)),
        rollups.all_time([fleet.id])[fleet.id].total,
        unrouted.all_time().total,
    }
    return count


def sample_with_a_fault(redis, number, fault):
    """Raises `fault` at the SQL statement with that number. Returns whether that statement was reached."""
    statements = []

    def execute(run, sql, *rest):
        if "SAVEPOINT" not in sql:
            statements.append(sql)
            if len(statements) == number:
                raise fault
        return run(sql, *rest)

    with suppress(fault), connection.execute_wrapper(execute):
        take_samples(redis)
    return len(statements) >= number


def sample_and_die_after_the_commit(redis):
    with patch.object(outbox, "acknowledge", side_effect=Killed), pytest.raises(Killed):
        take_samples(redis)


def lose_the_reply(router):
    send = router.redis.eval

    async def send_and_fail(script, *rest):
        reply = await send(script, *rest)
        if script == outbox.SEND:
            raise RedisError
        return reply

    with patch.object(router.redis, "eval", send_and_fail), pytest.raises(RedisError):
        router.refuse_one()


@pytest.mark.parametrize("fault", [Killed, OperationalError, DataError])
def test_a_fault_at_any_statement_loses_nothing(routers, redis, fleet, fault):
    routers[0].refuse_one()
    number = 1
    while sample_with_a_fault(redis, number, fault):
        number += 1
        assert stored(fleet) == 0
    assert (number > 10, stored(fleet), outbox.waiting(redis)) == (True, 1, [])


def test_a_crash_after_the_commit_counts_nothing_twice(routers, redis, fleet):
    routers[0].refuse_one()
    sample_and_die_after_the_commit(redis)
    routers[0].refuse_one()
    take_samples(redis)
    assert (stored(fleet), outbox.waiting(redis)) == (2, [])


def test_a_router_sends_again_only_what_an_emptied_redis_had_not_passed_on(routers, redis, fleet):
    routers[0].refuse_one()
    take_samples(redis)
    routers[0].refuse_one()
    redis.flushall()
    routers[0].refuse_one()
    assert len(outbox.waiting(redis)) == 2
    take_samples(redis)
    assert stored(fleet) == 3


@pytest.mark.parametrize("seed", range(3))
def test_any_history_of_faults_counts_each_request_once(routers, redis, fleet, seed):
    rng, sent = random.Random(seed), 0
    steps = [
        lambda: take_samples(redis),
        lambda: sample_with_a_fault(redis, rng.randint(1, 15), Killed),
        lambda: sample_and_die_after_the_commit(redis),
        redis.flushall,
    ]
    for _ in range(30):
        rng.choice([CountingRouter.refuse_one, lose_the_reply])(rng.choice(routers))
        sent += 1
        rng.choice(steps)()
    for router in routers:
        router.flush()
    take_samples(redis)
    assert stored(fleet) == sent


def test_a_reading_that_cannot_be_decoded_blocks_no_other(routers, redis, fleet):
    redis.rpush(redis_keys.METER_READINGS, "{")
    routers[0].refuse_one()
    take_samples(redis)
    assert (stored(fleet), outbox.waiting(redis)) == (1, [])


def test_a_request_that_ends_after_its_fleets_removal_is_counted(routers, redis, admin, fleet):
    remove_fleet(admin, fleet, "Done.")
    routers[0].refuse_one()
    take_samples(redis)
    assert stored(fleet) == 1


@pytest.mark.slow
@pytest.mark.any_database
def test_a_site_that_is_stopped_stores_its_last_requests(site):
    site.start("--no-demo")
    assert CLIENT.post(f"{site.url}/v1/completions").status_code == 401
    site.close()
    with closing(sqlite3.connect(site.home / "fleetops.sqlite3")) as database:
        [(packed,)] = database.execute("SELECT by_key FROM fleets_unroutedrollup WHERE step_s = 0")
    assert msgspec.msgpack.decode(packed)[NO_KEY]["errors"] == {"invalid_api_key": 1}
