from dataclasses import replace
from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.fleets import disclosure
from fleetops.fleets.configuration import Choices, configure
from fleetops.fleets.decisions import Proposal, decide
from fleetops.record import log
from fleetops.sizing.advice import telling
from fleetops.sizing.advice.question import Question
from fleetops.sizing.consulting import consult
from fleetops.sizing.judging import Figures, judge
from fleetops.sizing.models import Check
from fleetops.sizing.outcomes import period_of, publish_outcomes
from fleetops.sizing.stored import store
from tests.support.traffic import measure, rates

HOUR = timedelta(hours=1)


@pytest.fixture
def began():
    return timezone.now().replace(microsecond=0)


@pytest.fixture
def advised(admin, make_observed, began):
    """A fleet whose decision follows advice on an hour of traffic that two replicas serve."""
    fleet = make_observed(replicas=5, cycle_s=3600)
    store(fleet, rates([5] * 60, 60, began - HOUR, ready=5, service_time=2, late_share=0))
    advice = consult(fleet, Question(service_time_s=2))
    assert str(advice.choice.size) == "fixed at 2"
    decide(admin, fleet, telling.proposal(advice, advice.choice))
    return fleet


def outcome(fleet, now, decision=None):
    publish_outcomes(fleet, now)
    check = Check.objects.filter(decision=decision or fleet.latest_decision()).first()
    return check and check.entry and check.entry.content


def then(fleet, began, rate=5, minutes=70, **gauges):
    store(fleet, rates([rate] * minutes, 60, began, **gauges))
    return outcome(fleet, began + 2 * HOUR)


def test_a_prediction_that_holds_is_published_beside_what_happened_once(advised, began):
    assert outcome(advised, began + HOUR / 2) is None
    body = then(advised, began, ready=2, late_share=0.001)
    assert (body["verdict"], body["cause"], body["author"]["type"]) == ("right", None, "site")
    assert body["checks"] == advised.latest_decision().entry_id
    assert body["comparison"]["actual"] == {"replicas": 2, "within_percent": 99.9}
    assert body["comparison"]["predicted"]["replicas"] == body["comparison"]["replayed"]["replicas"] == 2
    head = log.head()
    publish_outcomes(advised, began + 3 * HOUR)
    assert log.head() == head


@pytest.mark.parametrize(
    ("rate", "gauges", "cause"),
    [
        (12, {"ready": 2, "late_share": 0.98}, "traffic"),
        (5, {"ready": 2, "late_share": 0.3}, "model"),
        (12, {"ready": 2, "late_share": 0.3}, "traffic and model"),
        (5, {"ready": 4, "late_share": 0}, "size"),
    ],
)
def test_a_miss_names_its_cause(advised, began, rate, gauges, cause):
    body = then(advised, began, rate, **gauges)
    assert (body["verdict"], body["cause"]) == ("wrong", cause)


def test_a_check_that_fails_holds_up_no_later_one(advised, began, monkeypatch):
    def fail_on_the_first(fleet, decision):
        if decision != fleet.latest_decision():
            raise ZeroDivisionError
        return period_of(fleet, decision)

    monkeypatch.setattr("fleetops.sizing.outcomes.period_of", fail_on_the_first)
    with pytest.raises(ZeroDivisionError):
        then(advised, began, ready=2, late_share=0)
    assert Check.objects.get().decision == advised.latest_decision()


def test_mean_queue_times_are_too_rough_to_blame_the_model_as_well(advised, began):
    store(advised, rates([5, 5, 5, 11] * 18, 60, began, ready=2, queue_time=3))
    body = outcome(advised, began + 2 * HOUR)
    assert body["comparison"]["replayed"]["within_percent"] > 30
    assert (body["cause"], body["comparison"]["actual"]["within_percent"]) == ("traffic", 0)
    assert "only mean queue times are known" in body["text"]


def test_longer_answers_are_a_change_of_traffic(advised, began):
    body = then(advised, began, ready=2, late_share=0.98, prompt_tokens=1000, output_tokens=600)
    assert body["cause"] == "traffic"
    assert "Work, against the traffic before" in str(body["figures"])


def test_another_model_is_not_the_simulators_fault(admin, advised, began):
    configure(admin, advised, Choices(model_name="a larger one"))
    assert then(advised, began, ready=2, late_share=0.5)["cause"] == "configuration"


def test_an_observed_fleet_is_checked_only_once_its_traffic_has_come(advised, began):
    assert then(advised, began, minutes=30, ready=2, late_share=0) is None
    assert then(advised, began, ready=2, late_share=0)["verdict"] == "right"


def test_traffic_alone_or_with_gaps_cannot_be_judged(admin, advised, began):
    assert "not the queue times" in then(advised, began)["text"]
    Check.objects.all().delete()
    advised.hours.all().delete()
    store(advised, rates([5] * 20 + [float("nan")] * 40 + [5] * 10, 60, began, ready=2, late_share=0))
    assert "was measured" in outcome(advised, began + 2 * HOUR)["text"]


def test_a_guess_that_the_model_never_made_is_not_blamed_on_the_traffic(admin, advised, began):
    decide(admin, advised, Proposal(1, "A guess.", expected_within_percent=99.9))
    assert then(advised, began, ready=1, late_share=0.98)["cause"] == "model"


@pytest.mark.parametrize(("rate", "verdict"), [(4, "right"), (12, "wrong")])
def test_a_decision_with_no_figures_is_checked_against_its_target(make_fleet, began, rate, verdict):
    fleet = make_fleet("chat", cycle_s=3600)
    measure(fleet, began, [rate] * 70)
    body = outcome(fleet, began + 2 * HOUR)
    assert (body["verdict"], body["source"], body["comparison"]["actual"]["replicas"]) == (
        verdict,
        "measured",
        2,
    )


def test_one_that_was_replaced_at_once_has_an_outcome_only_if_it_predicted(admin, advised, began):
    first, predicting = advised.decisions.order_by("entry_id")
    decide(admin, advised, Proposal(3, "Second thoughts."))
    then(advised, began, ready=3, late_share=0)
    assert outcome(advised, began + 2 * HOUR, first) is None
    assert outcome(advised, began + 2 * HOUR, predicting)["verdict"] == "unclear"


def test_a_temporary_decision_is_checked_when_it_ends(admin, advised, began):
    decide(admin, advised, Proposal(4, "A launch.", ends=began + HOUR / 2, expected_replicas=4))
    store(advised, rates([5] * 31, 60, began, ready=4, late_share=0))
    assert outcome(advised, began + 0.6 * HOUR)["verdict"] == "right"


def test_a_withheld_or_redacted_decision_is_not_given_away(admin, advised, began):
    proposal = Proposal(2, "Secret.", expected_replicas=2)
    configure(admin, advised, Choices(level="private"))
    withheld = decide(admin, advised, proposal)
    configure(admin, advised, Choices(level="lessons"))
    assert then(advised, began, ready=2, late_share=0)
    assert not Check.objects.get(decision=withheld).entry.body.public
    redacted = decide(admin, advised, replace(proposal, why="Wrongly said."))
    log.append(disclosure.draft_redaction(admin, redacted.entry_id, "It named a customer.", ""))
    assert outcome(advised, began + 2 * HOUR, redacted) is None


def test_small_misses_that_add_up_are_blamed_on_the_larger():
    assert judge(Figures(10), Figures(10.8), Figures(11.2)) == ("wrong", "traffic")
    assert judge(Figures(10), Figures(10.3), Figures(11.2)) == ("wrong", "model")
    assert judge(Figures(10), Figures(), Figures(None, 99)) == ("unclear", None)


def test_running_at_the_decided_size_does_not_show_that_the_target_was_kept(advised, began):
    assert then(advised, began, rate=50, ready=2)["verdict"] == "unclear"


@pytest.mark.parametrize("late_share", [0, 0.5])
def test_queue_times_for_a_few_minutes_do_not_stand_for_the_cycle(advised, began, late_share):
    body = then(advised, began, ready=2, late_share=[late_share] * 10 + [float("nan")] * 60)
    assert (body["verdict"], body["comparison"]["actual"]["within_percent"]) == ("unclear", None)


def test_nor_do_the_replicas_of_a_few_minutes(advised, began):
    body = then(advised, began, ready=[5] * 10 + [float("nan")] * 60, late_share=0)
    assert (body["verdict"], body["comparison"]["actual"]["replicas"]) == ("right", None)
