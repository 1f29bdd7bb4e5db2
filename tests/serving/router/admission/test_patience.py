from serving.router.admission.patience import REMEMBERED_S, Patience, ServiceTimes
from serving.router.admission.tickets import Claim, Priority
from serving.router.auth import Caller

ANSWER, START = ServiceTimes(2, 4), ServiceTimes(0.1, 0.2)
NORMAL, AT_RISK, TOO_LATE = Priority


def claim(key="a", **fields):
    return Claim("f1", Caller(key, True, {}), 1, arrived_at=0, **fields)


def priorities(patience, waiting, *waits_s):
    return [patience.priority_of(waiting, each, ANSWER, START) for each in waits_s]


def test_a_stated_timeout_defers_a_request_until_its_caller_has_outlasted_it():
    found = priorities(Patience(), claim(timeout_s=10), 2.9, 3.1, 8.1, 12.6)
    assert found == [NORMAL, AT_RISK, TOO_LATE, NORMAL]


def test_a_stream_needs_only_its_first_token_within_a_stated_timeout():
    assert priorities(Patience(), claim(timeout_s=10, stream=True), 4.8, 9) == [NORMAL, AT_RISK]


def test_callers_who_give_up_teach_their_key_and_any_that_states_nothing():
    patience = Patience()
    assert priorities(patience, claim(), 9) == [NORMAL]
    patience.note_give_up(claim(), 10)
    assert priorities(patience, claim(timeout_s=600), 2, 4, 9) == [NORMAL, AT_RISK, TOO_LATE]
    assert priorities(patience, claim("b"), 9) == [TOO_LATE]
    assert priorities(patience, claim("b", timeout_s=600), 9) == [NORMAL]
    patience.forget_old(10 + REMEMBERED_S)
    assert priorities(patience, claim(), 9) == [NORMAL]


def test_a_caller_who_outlasts_the_hasty_ones_is_judged_by_the_patient_ones():
    patience = Patience()
    for waited_s in (5, 5, 5, 60):
        patience.note_give_up(claim(), waited_s)
    assert priorities(patience, claim(), 4, 7, 40, 76) == [TOO_LATE, NORMAL, AT_RISK, NORMAL]
