import json

import httpx2
import openai
import pytest

from serving.protocol import replica_flags
from serving.protocol.replica_flags import ReplicaFlag
from tests.support.http import text_of
from tests.support.waiting import wait_for


def test_dead_replicas_cost_a_request_none_of_its_attempts(router, rotate, stand_in):
    dead = stand_in()
    dead.kill()
    rotate(dead, dead, dead, dead, stand_in())
    assert {router.served_by() for _ in range(6)} == {"r4"}


@pytest.mark.parametrize("status", [302, 401, 404, 429, 500, 503])
def test_a_replicas_own_fault_is_retried_on_another(router, rotate, stand_in, status):
    rotate(stand_in(status=status), stand_in())
    assert {router.served_by(stream=bool(n % 2)) for n in range(6)} == {"r1"}


def test_a_retry_that_waits_for_another_replica_blocks_no_other_request(
    router, rotate, stand_in, in_flight, queued
):
    full, picky = stand_in(hang_at=0), stand_in(status=500, spares_bytes=500)
    rotate(full, slots=1)
    running = router.send_only()
    wait_for(lambda: in_flight() == [1])
    rotate(full, picky, slots=1)
    retried = router.send_only(user="u" * 500)
    wait_for(lambda: picky.seen["requests"] == 1 and queued() == 1)
    assert router.served_by() == "r1"
    full.tell(hang_at=None)
    assert [each.getresponse().status for each in (running, retried)] == [200, 200]


def test_a_retry_is_not_displaced_from_a_full_queue(router, rotate, stand_in, in_flight, queued):
    full, failing = stand_in(hang_at=0), stand_in(status=500)
    rotate(full, slots=1)
    connections = [router.send_only()]
    wait_for(lambda: in_flight() == [1])
    rotate(full, failing, slots=1, queue_limit=2)
    for count in (1, 2):
        connections.append(router.send_only())
        wait_for(
            lambda count=count: (failing.seen["requests"], queued(), in_flight(2)) == (count, count, [1, 0])
        )
    rotate(full, slots=1, queue_limit=2)
    assert router.post("other").status_code == 429
    full.tell(hang_at=None)
    assert [each.getresponse().status for each in connections] == [200] * 3


def test_a_stream_whose_replica_dies_before_its_first_token_moves(router, rotate, stand_in):
    dying, _ = rotate(stand_in(die_at=0), stand_in())
    assert [text_of(router.stream()) for _ in range(2)] == ["0 1 2 "] * 2
    dying.process.wait(30)


def test_a_request_that_kills_replicas_gets_three_attempts(router, rotate, stand_in, all_released):
    replicas = rotate(*(stand_in(die_at=0) for _ in range(4)))
    assert router.post().status_code == 502
    [survivor] = [replica for replica in replicas if not has_died(replica)]
    assert survivor.seen["requests"] == 0
    all_released()


def has_died(replica):
    try:
        replica.tell()
    except httpx2.TransportError:
        return True
    return False


def test_only_the_client_sees_what_a_failing_replica_said(router, rotate, stand_in, caplog, redis):
    rotate(stand_in(status=500, error=json.dumps({"error": {"message": "Cannot read: my secret"}})))
    response = router.post(messages=[{"role": "user", "content": "my secret"}])
    assert (response.status_code, "Cannot read: my secret" in response.text) == (502, True)
    router.stop()
    assert "status 500" in caplog.text
    assert "secret" not in caplog.text + str(redis.lrange("fleetops:readings", 0, -1))


def test_replicas_that_are_all_too_busy_give_503(router, rotate, stand_in):
    rotate(stand_in(status=429))
    response = router.post()
    assert (response.status_code, response.headers["Retry-After"]) == (503, "5")


@pytest.mark.slow
def test_a_request_that_times_out_moves_and_gives_its_slot_back(router, rotate, stand_in, all_released):
    stuck, _ = rotate(stand_in(hang_at=0), stand_in(), timeout_s=1)
    assert {router.served_by() for _ in range(2)} == {"r1"}
    all_released()
    wait_for(lambda: stuck.seen["running"] == 0)


@pytest.fixture
def cut(router, rotate, stand_in, redis):
    """Cuts a stream of ten tokens after four, with another replica at hand."""

    def chunks(fault, **second):
        [first] = rotate(stand_in(hang_at=4), takes_seeds=True)
        stream = router.stream(max_tokens=10, stream_options={"include_usage": True})
        yield from (next(stream) for _ in range(4))
        cut.replicas = rotate(first, stand_in(**second), takes_seeds=True)
        cut.first_body = first.seen["body"]
        if fault == "evacuated":
            replica_flags.put(redis, ReplicaFlag.EVACUATED, "r0", 60)
        elif fault == "killed":
            first.kill()
        else:
            first.tell(hang_at=None, end_early_at=4)
        yield from stream

    cut = chunks
    return chunks


@pytest.mark.parametrize(
    ("fault", "tokens_per_chunk"), [("killed", 1), ("ended early", 3), ("evacuated", 10)]
)
def test_a_cut_stream_is_resumed_exactly(cut, all_released, fault, tokens_per_chunk):
    *chunks, last = cut(fault, tokens_per_chunk=tokens_per_chunk)
    assert text_of(chunks) == "0 1 2 3 4 5 6 7 8 9 "
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk.id, chunk.model) for chunk in (*chunks, last)} == {(chunks[0].id, "chat")}
    assert (last.choices, last.usage.completion_tokens) == ([], 10)
    assert cut.replicas[1].seen["body"]["seed"] == cut.first_body["seed"]
    all_released()


@pytest.mark.parametrize("second", [{"separator": ","}, {"end_early_at": 2}])
def test_a_cut_stream_that_cannot_be_resumed_ends_in_an_error_and_never_looks_whole(cut, second):
    received = []
    with pytest.raises(openai.APIError, match="mid-answer"):
        received.extend(cut("killed", **second))
    assert text_of(received) == "0 1 2 3 "
    assert not any(chunk.choices[0].finish_reason for chunk in received)
