import httpx2
import openai
import pytest

from tests.support.http import text_of


def test_requests_pass_over_a_dead_replica(router, rotate, stand_in):
    dead, _ = rotate(stand_in(), stand_in())
    dead.kill()
    assert {router.post().headers["X-Fleetops-Replica"] for _ in range(6)} == {"r1"}


def test_a_replicas_own_fault_is_retried_on_another(router, rotate, stand_in):
    rotate(stand_in(status=500), stand_in())
    assert {router.post().status_code for _ in range(6)} == {200}


def test_a_stream_whose_replica_dies_before_its_first_token_moves(router, rotate, stand_in):
    dying, _ = rotate(stand_in(die_at=0), stand_in())
    assert [text_of(router.stream()) for _ in range(2)] == ["0 1 2 "] * 2
    assert dying.process.wait(30) == 1


@pytest.mark.parametrize("fault", ["die_at", "end_early_at"])
def test_a_stream_that_is_cut_ends_in_an_error_and_never_looks_whole(router, rotate, stand_in, fault):
    [replica] = rotate(stand_in(hang_at=1))
    stream = router.stream()
    assert next(stream).choices[0].delta.content == "0 "
    replica.tell(hang_at=None, token_s=0.05, **{fault: 2})
    with pytest.raises(openai.APIError, match="mid-answer"):
        list(stream)


def test_a_request_that_kills_replicas_gets_three_attempts(router, rotate, stand_in):
    replicas = rotate(*(stand_in(die_at=0) for _ in range(4)))
    assert router.post().status_code == 502
    [survivor] = [replica for replica in replicas if not has_died(replica)]
    assert survivor.seen["requests"] == 0


def has_died(replica):
    try:
        replica.tell()
    except httpx2.TransportError:
        return True
    return False
