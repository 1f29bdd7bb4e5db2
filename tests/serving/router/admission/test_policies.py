import pytest

from serving.protocol import redis_keys, replica_flags
from serving.protocol.replica_flags import ReplicaFlag
from serving.protocol.routing_table import RoutingPolicy
from tests.support.waiting import wait_for

STORY = "Once upon a time. " * 200


def saying(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def one_heavy_and_two_light(router, rotate, stand_in, in_flight):
    """r0 has one long request, and r1 two short ones."""
    replicas, connections = [stand_in(hang_at=1), stand_in(hang_at=1)], []
    for ready, max_tokens in (([replicas[0]], 5000), ([None, replicas[1]], 5), ([None, replicas[1]], 5)):
        rotate(*ready)
        connections.append(router.send_only(stream=True, max_tokens=max_tokens))
        wait_for(lambda: sum(in_flight(2)) == len(connections))
    yield replicas
    for connection in connections:
        connection.close()


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (RoutingPolicy.LEAST_LOAD, {"r1"}),
        (RoutingPolicy.LEAST_CONNECTIONS, {"r0"}),
        (RoutingPolicy.ROUND_ROBIN, {"r0", "r1"}),
    ],
)
def test_each_policy_weighs_its_own_measure(
    router, rotate, one_heavy_and_two_light, in_flight, policy, expected
):
    rotate(*one_heavy_and_two_light, policy=policy)
    chosen = set()
    for _ in range(4):
        chosen.add(router.served_by(max_tokens=1))
        wait_for(lambda: in_flight(2) == [1, 2])
    assert chosen == expected


def test_load_falls_as_a_prompt_is_read_and_its_answer_written(router, rotate, stand_in, redis):
    [replica] = rotate(stand_in(hang_at=0, separator="..."))
    connection = router.send_only(stream=True, max_tokens=10, messages=saying(STORY))
    for hang_at, least, most in ((0, 900, 930), (1, 9, 9), (8, 2, 2)):
        replica.tell(hang_at=hang_at)
        wait_for(
            lambda least=least, most=most: least <= int(redis.hget(redis_keys.COUNTS, "load r0") or 0) <= most
        )
    connection.close()


@pytest.mark.parametrize("policy", RoutingPolicy)
def test_idle_replicas_take_turns(router, rotate, stand_in, policy):
    rotate(stand_in(), stand_in(), policy=policy)
    assert {router.served_by() for _ in range(4)} == {"r0", "r1"}


def test_a_returning_replica_gets_its_slots_one_by_one(router, rotate, stand_in, redis, in_flight, queued):
    rotate(stand_in(hang_at=0), stand_in(hang_at=0))
    replica_flags.put(redis, ReplicaFlag.RETURNING, "r0", 3600)
    connections = [router.send_only() for _ in range(8)]
    wait_for(lambda: (in_flight(2), queued()) == ([1, 4], 3))
    replica_flags.put(redis, ReplicaFlag.RETURNING, "r0", replica_flags.SLOW_START_S / 4)
    wait_for(lambda: in_flight(2) == [4, 4])
    for connection in connections:
        connection.close()
