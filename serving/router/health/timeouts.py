"""Computes how long a healthy replica may send nothing: on one attempt, and on all of them together."""

from serving.protocol.health_reports import HealthSignal
from serving.protocol.routing_table import RoutingConfig
from serving.router.attempt import Attempt
from serving.router.health.latency import LatencyEstimator

# How much longer than usual a healthy replica may take.
MARGIN = 2
# The margin where no probe can confirm a hang: it would wait for a slot, or the replica serves others.
WIDE_MARGIN = 4
STALLS_PER_TIMEOUT = 3


def is_mid_stream(attempt: Attempt) -> bool:
    """Whether the attempt should be receiving tokens continuously."""
    return attempt.first_token_at is not None and not attempt.request.may_pause


def add_allowances(signal: HealthSignal, attempt: Attempt, estimates: LatencyEstimator) -> None:
    """Raises the signal's allowances to cover the time for which this attempt may silence its replica."""
    request = attempt.request
    if is_mid_stream(attempt):
        signal.mid_stream = True
        signal.prefill_s = max(signal.prefill_s, attempt.grace_s)
        return
    if attempt.first_token_at is None and request.stream:
        signal.prefill_s = max(signal.prefill_s, MARGIN * estimates.prefill_s(request), attempt.grace_s)
    if request.stream and not request.may_pause:
        return
    # Its prefill comes first, and after that it delays no stream.
    if attempt.duration_s < MARGIN * estimates.prefill_s(request):
        signal.prefill_s = max(signal.prefill_s, MARGIN * estimates.prefill_s(request))
    long_s = estimates.answer_s(request, estimates.long_tokens(request))
    allowed_s = estimates.answer_s(request, request.max_tokens or 0)
    signal.response_s = max(signal.response_s, MARGIN * long_s, attempt.grace_s)
    signal.max_response_s = max(signal.max_response_s, WIDE_MARGIN * long_s, MARGIN * allowed_s)


def timeout_for(attempt: Attempt, estimates: LatencyEstimator, config: RoutingConfig) -> float:
    """Returns the seconds of silence after which the attempt times out, even if its replica serves others."""
    request = attempt.request
    if is_mid_stream(attempt):
        allowance_s = MARGIN * estimates.interruption_s
    elif request.max_tokens is None:
        return config.timeout_s
    else:
        allowance_s = WIDE_MARGIN * estimates.answer_s(request, request.max_tokens)
    return min(config.timeout_s, max(attempt.grace_s, STALLS_PER_TIMEOUT * config.stall_s + allowance_s))
