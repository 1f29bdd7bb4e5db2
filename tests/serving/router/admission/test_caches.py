"""How the default policy weighs the replicas' prefix caches against their load."""

import json
import random
import re
from collections import Counter
from contextlib import ExitStack, suppress

import httpx2
import pytest

from serving.api.endpoints import CHAT
from serving.protocol import redis_keys, routing_table
from serving.protocol.routing_table import RoutingTable, Target
from serving.router.health.latency import LatencyEstimator
from tests.support.http import CLIENT
from tests.support.llama_server import PROGRAM, LlamaServer, make_gguf
from tests.support.router import FLEET
from tests.support.waiting import wait_for

PREFIXES = redis_keys.PROMPT_PREFIXES + FLEET


def text(size, seed):
    return random.Random(seed).randbytes(size // 2).hex()


def turn(conversation, number, system_bytes=40_000, message_bytes=2000):
    messages = [{"role": "system", "content": text(system_bytes, "system")}]
    for index in range(2 * number + 1):
        content = text(message_bytes, f"{conversation} {index}")
        messages.append({"role": "assistant" if index % 2 else "user", "content": content})
    return messages


def replica_of(connection):
    # The response is kept, since dropping it would hang up.
    connection.response = connection.getresponse()
    return connection.response.headers["X-Fleetops-Replica"]


def hang_up(connection):
    connection.response.close()
    connection.close()


@pytest.fixture
def replicas(rotate, stand_in):
    """Three, on which an answer of more than four tokens never ends."""
    return rotate(*(stand_in(hang_at=4) for _ in range(3)), slots=256)


@pytest.fixture
def hold(router):
    with ExitStack() as stack:

        def send(**body):
            connection = router.send_only(**{"stream": True, "max_tokens": 200} | body)
            stack.callback(connection.close)
            return connection

        yield send


@pytest.fixture
def ask(router, redis):
    """Returns the replica that answered, once the request's slot is free. `on` leaves it no other."""

    def running():
        return redis.hget(redis_keys.COUNTS, f"running {FLEET} other")

    def send(messages, on=None):
        closed = [redis_keys.REPLICA_LIMITS + name for name in ("r0", "r1", "r2") if on and name != on]
        for key in closed:
            redis.set(key, "0 0 0")
        replica = router.served_by(key="other", messages=messages, max_tokens=1)
        for key in closed:
            redis.delete(key)
        wait_for(lambda: not running())
        return replica

    return send


def test_conversations_behind_one_long_system_prompt_each_stay_with_their_cache(replicas, ask):
    homes = {name: ask(turn(name, 0), on=name) for name in ("r0", "r1", "r2")}
    for number in (1, 2, 3):
        for name in ("r2", "r2", "r0", "r1"):
            assert ask(turn(name, number)) == homes[name]


def test_a_conversation_returns_to_a_busier_replica_unless_the_load_outweighs_its_cache(replicas, ask, hold):
    home = ask(turn("a", 0))
    assert [replica_of(hold(messages=turn("a", number))) for number in (1, 2)] == [home, home]
    assert ask(turn("a", 3)) == home
    assert replica_of(hold(messages=turn("a", 4), max_tokens=10**6)) == home
    assert ask(turn("a", 5)) != home


def test_a_conversation_does_not_wait_for_a_full_replica(replicas, rotate, ask, hold):
    rotate(*replicas, slots=1)
    home = replica_of(hold(messages=turn("a", 0)))
    moved = ask(turn("a", 1))
    assert moved != home
    assert ask(turn("a", 2)) == moved


def test_a_popular_prefix_spreads_over_replicas_that_have_many_slots(replicas, ask, hold):
    ask(turn("first", 0, message_bytes=20))
    counts = Counter(replica_of(hold(messages=turn(n, 0, message_bytes=20))) for n in range(45))
    assert len(counts) == 3
    assert min(counts.values()) >= 10


def test_a_prefix_counts_for_every_replica_that_has_it(replicas, ask, hold):
    for name in ("r0", "r1"):
        ask(turn(name, 0), on=name)
    assert {replica_of(hold(messages=turn(n, 0))) for n in range(3)} == {"r0", "r1"}


def test_a_replica_that_had_a_prefix_long_ago_counts_for_less(replicas, ask):
    ask(turn("a", 0), on="r0")
    ask([{"role": "user", "content": text(900_000, "much else")}])
    ask(turn("a", 0), on="r1")
    assert {ask(turn("a", 0)) for _ in range(3)} == {"r1"}


def test_cached_tokens_are_no_load(replicas, ask, hold, redis, all_released):
    home = ask(turn("a", 0))
    for replica in replicas:
        replica.tell(hang_at=0)
    connection = hold(messages=turn("a", 1), max_tokens=1)
    load = wait_for(lambda: redis.hget(redis_keys.COUNTS, f"load {home}"))
    assert 1000 < int(load) < 1050
    connection.close()
    all_released()


@pytest.mark.parametrize(("read_s", "second"), [(3600, "d"), (0, "a")])
def test_a_queued_request_is_passed_only_for_as_long_as_its_cache_would_save(
    replicas, rotate, ask, hold, queued, monkeypatch, read_s, second
):
    for name, home in zip("abcd", ("r0", "r1", "r1", "r1"), strict=True):
        ask(turn(name, 0), on=home)
    rotate(*replicas[:2], slots=1)
    running = {replica_of(connection): connection for connection in (hold(), hold())}
    monkeypatch.setattr(LatencyEstimator, "prefill_s", lambda *_: read_s)
    waiting = {}
    for name in "acd":
        waiting[name] = hold(messages=turn(name, 1))
        wait_for(lambda: queued() == len(waiting))
    hang_up(running["r1"])
    assert replica_of(waiting["c"]) == "r1"
    hang_up(waiting["c"])
    assert replica_of(waiting[second]) == "r1"


def test_cache_hits_do_not_shorten_the_time_allowed_for_a_miss():
    request = CHAT.read_request(CHAT.prompt, json.dumps({"model": "chat", "messages": turn("a", 0)}).encode())
    estimates = LatencyEstimator()
    for _ in range(50):
        estimates.add_prefill(request, 0.1, concurrency=1, cached_tokens=request.prompt_tokens - 100)
    miss_s = request.prompt_tokens * 0.1 / 100
    assert estimates.prefill_s(request) == pytest.approx(miss_s)
    assert estimates.overdue_s(request) > miss_s


def test_redis_holds_no_text_and_no_replica_that_has_left(replicas, rotate, ask, redis):
    ask(turn("a", 0), on="r0")
    rotate(None, *replicas[1:])
    ask(turn("a", 0), on="r1")
    entries = redis.hgetall(PREFIXES)
    del entries["time"]
    assert 0 < len(entries) < 30
    assert all(re.fullmatch(r"\d+ r1 \d+", entry) for entry in entries.values())
    assert redis.ttl(PREFIXES) > 0


def test_a_router_of_the_last_version_shares_the_table(replicas, ask, redis, monkeypatch, all_released):
    """It sends no `read_s`, takes back a ticket's whole load, and writes entries with no time."""
    ask(turn("a", 0))
    for bucket, entry in redis.hgetall(PREFIXES).items():
        redis.hset(PREFIXES, bucket, " ".join(entry.split()[:2]))
    monkeypatch.setattr(LatencyEstimator, "prefill_s", lambda *_: None)
    assert len({ask(turn("a", number)) for number in (1, 2, 3)}) == 1
    all_released()


@pytest.mark.slow
@pytest.mark.skipif(not PROGRAM, reason="llama-server is not installed")
def test_real_servers_find_each_conversation_in_their_caches(router, redis, tmp_path, all_released):
    def is_up(server):
        with suppress(httpx2.TransportError):
            return CLIENT.get(server.url + "/models").status_code == 200

    model = make_gguf(tmp_path / "m.gguf")
    with LlamaServer(model) as first, LlamaServer(model) as second:
        wait_for(lambda: is_up(first) and is_up(second))
        targets = [Target(f"r{n}", server.url, "m", 2) for n, server in enumerate((first, second))]
        routing_table.publish(redis, FLEET, RoutingTable(targets))
        last_tokens = {}
        for number in range(3):
            for name in "abba" if number else "ab":
                messages = [{"role": "system", "content": name}, *turn(name, number, 0, 600)[1:]]
                usage = router.post(messages=messages, max_tokens=1).json()["usage"]
                assert usage["prompt_tokens_details"]["cached_tokens"] >= last_tokens.get(name, 0) - 1
                last_tokens[name] = usage["prompt_tokens"]
                all_released()
