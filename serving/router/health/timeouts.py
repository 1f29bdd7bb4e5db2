"""How long a healthy replica may be silent over an attempt."""

from serving.protocol.health_reports import HealthSignal
from serving.protocol.routing_table import RoutingConfig
from serving.router.attempt import Attempt
from serving.router.health.latency import LatencyEstimator

# How much longer than usual a healthy replica may take.
MARGIN = 2
# Where silence alone must decide: a probe would only wait for a slot, or the replica serves others.
WIDE_MARGIN = 4
LONE_STALLS = 3


def is_mid_answer(attempt: Attempt) -> bool:
    """Tokens are due all the time. Some servers hold a tool call back until it is whole."""
    return attempt.first_token_at is not None and not attempt.request.has_tools


def explain(evidence: HealthSignal, attempt: Attempt, habits: LatencyEstimator) -> None:
    """Adds to the evidence the silence of the whole replica that this attempt would account for."""
    request = attempt.request
    if is_mid_answer(attempt):
        evidence.mid_answer = True
        evidence.reading_s = max(evidence.reading_s, attempt.grace_s)
        return
    if attempt.first_token_at is None and request.stream:
        evidence.reading_s = max(evidence.reading_s, MARGIN * habits.reading_s(request), attempt.grace_s)
    if request.stream and not request.has_tools:
        return
    # Its prompt is read at its start, and after that holds up no stream.
    if attempt.metered_at - attempt.started_at < MARGIN * habits.reading_s(request):
        evidence.reading_s = max(evidence.reading_s, MARGIN * habits.reading_s(request))
    long_s = habits.answer_s(request, habits.long_tokens(request))
    allowed_s = habits.answer_s(request, request.max_tokens or 0)
    evidence.answering_s = max(evidence.answering_s, MARGIN * long_s, attempt.grace_s)
    evidence.at_most_s = max(evidence.at_most_s, WIDE_MARGIN * long_s, MARGIN * allowed_s)


def longest_s(attempt: Attempt, habits: LatencyEstimator, rules: RoutingConfig) -> float:
    """For this attempt alone, whatever its replica does for others."""
    request = attempt.request
    if is_mid_answer(attempt):
        explained_s = MARGIN * habits.interruption_s
    elif request.max_tokens is None:
        return rules.timeout_s
    else:
        explained_s = WIDE_MARGIN * habits.answer_s(request, request.max_tokens)
    return min(rules.timeout_s, max(attempt.grace_s, LONE_STALLS * rules.stall_s + explained_s))
