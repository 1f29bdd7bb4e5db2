"""Counts the time for which an attempt waits inside its engine, which is queue time and not service."""

from serving.protocol.replica_limits import EngineQueue
from serving.router.attempt import Attempt
from serving.router.health.latency import LatencyEstimator

# A stream that has begun and is silent for this long may have been preempted.
PAUSED_S = 1
# The end of a wait is seen this much late, at most.
REPORTING_DELAY_S = 0.5
# Requests that are sent this close together may reach the engine in any order.
SAME_MOMENT_S = 0.1


def may_be_waiting(attempt: Attempt, now: float) -> bool:
    return attempt.first_token_at is None or now - attempt.progress_at > PAUSED_S


def was_passed(attempt: Attempt, newest_begun_at: float) -> bool:
    """`newest_begun_at` is the start of the latest attempt on its replica that has had a first token."""
    return newest_begun_at > attempt.started_at + SAME_MOMENT_S


def is_overdue(attempt: Attempt, estimates: LatencyEstimator, newest_begun_at: float, now: float) -> bool:
    # Engines serve in order. A stream that was passed is slow for another reason, such as hidden reasoning.
    if (
        not attempt.request.stream
        or attempt.first_token_at is not None
        or was_passed(attempt, newest_begun_at)
    ):
        return False
    return now - attempt.started_at > estimates.overdue_s(attempt.request, attempt.ticket.cached_tokens)


def newly_waited_s(attempt: Attempt, queue: EngineQueue) -> float:
    """The part of the engine queue's period that the attempt spent in it, and that is not yet counted."""
    since = max(attempt.waits_counted_until, attempt.granted_at, queue.since)
    attempt.waits_counted_until = max(since, queue.until)
    return max(0, queue.until - since) if attempt.granted_at >= queue.waiting_from else 0


def correction_s(attempt: Attempt, estimates: LatencyEstimator, now: float) -> float:
    """What to add to a stream's wait at its first token, which shows the wait's end more exactly."""
    reading_s = estimates.idle_first_token_s(attempt.request, attempt.ticket.cached_tokens)
    waited_s = max(0, now - attempt.started_at - reading_s)
    return min(waited_s - attempt.engine_wait_s, REPORTING_DELAY_S)
