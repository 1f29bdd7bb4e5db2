"""Monitors a router's attempts: updates their load, aborts those that time out, and reports on health."""

import random
import secrets
import time
from collections import defaultdict

import msgspec

from serving.protocol.health_reports import HealthReport, HealthSignal, LatencySample
from serving.router.admission.controller import AdmissionController
from serving.router.attempt import Attempt
from serving.router.failures import AttemptMoved, AttemptTimedOut
from serving.router.health import timeouts
from serving.router.health.latency import LatencyEstimator
from serving.router.metrics.meter import Meter

SAMPLES_PER_REPORT = 4
# After a longer gap between checks, this process was stalled, and no replica is to blame for a silence.
STALLED_LOOP_S = 2


class InFlightMonitor:
    def __init__(self, admission: AdmissionController, meter: Meter) -> None:
        self.estimates: defaultdict[str, LatencyEstimator] = defaultdict(LatencyEstimator)
        self._name = secrets.token_hex(8)
        self._admission = admission
        self._meter = meter
        self._attempts: set[Attempt] = set()
        self._signals: dict[str, HealthSignal] = {}
        self._checked_at = time.monotonic()

    def begin(self, attempt: Attempt) -> None:
        self._attempts.add(attempt)
        self.estimates[attempt.ticket.claim.fleet_id].add_prompt(attempt.request)

    def first_token(self, attempt: Attempt) -> None:
        estimates, now = self.estimates[attempt.ticket.claim.fleet_id], time.monotonic()
        estimates.add_prefill(attempt.request, now - attempt.started_at)
        self._admission.update_load(attempt.ticket, _load_left(attempt, estimates, now))

    def end(self, attempt: Attempt) -> None:
        self._attempts.discard(attempt)
        self._meter_busy(attempt, time.monotonic())
        self._meter.count_attempt_end(attempt.ticket.claim.fleet_id, attempt.duration_s)
        # Even an empty signal tells the node agent that the request is no longer in flight.
        self._signal_for(attempt).progressed |= attempt.has_progressed

    def answered(self, attempt: Attempt, prompt_tokens: int, output_tokens: int) -> None:
        signal = self._signal_for(attempt)
        signal.progressed = True
        signal.answered += 1
        if not attempt.stalled:
            self.estimates[signal.fleet_id].add_answer(attempt.request, output_tokens, attempt.duration_s)
            sample = LatencySample(
                attempt.duration_s, prompt_tokens, output_tokens, attempt.ticket.concurrency
            )
            # Reservoir sampling.
            if len(signal.samples) < SAMPLES_PER_REPORT:
                signal.samples.append(sample)
            elif (index := int(random.random() * signal.answered)) < SAMPLES_PER_REPORT:
                signal.samples[index] = sample

    def note_failure(self, attempt: Attempt, cause: str) -> None:
        self._signal_for(attempt).last_error = cause

    def blame(self, attempt: Attempt) -> None:
        """Reports a failed attempt whose request another replica then answered, so the request was sound."""
        self._signal_for(attempt).blamed_s.append(time.monotonic() - attempt.metered_at)

    def check_all(self) -> str:
        """Checks every attempt, and returns the health report since the last check, or "" if it is empty."""
        now = time.monotonic()
        paused, self._checked_at = now - self._checked_at > STALLED_LOOP_S, now
        for attempt in self._attempts:
            self._meter_busy(attempt, now)
            if attempt.target.replica_id in self._admission.evacuated:
                attempt.abort(AttemptMoved("it was taken out of rotation"))
            elif attempt.client.awaits_client or paused:
                attempt.progress_at, attempt.stalled = now, True
            else:
                self._check(attempt, now)
        signals, self._signals = self._signals, {}
        return msgspec.json.encode(HealthReport(self._name, signals)).decode() if signals else ""

    def _check(self, attempt: Attempt, now: float) -> None:
        signal = self._signal_for(attempt)
        estimates = self.estimates[signal.fleet_id]
        config = self._admission.routing_table(signal.fleet_id).config
        self._admission.update_load(attempt.ticket, _load_left(attempt, estimates, now))
        signal.in_flight += 1
        if attempt.has_progressed:
            attempt.progress_at, attempt.events_seen, signal.progressed = now, attempt.events, True
        timeouts.add_allowances(signal, attempt, estimates)
        if (silent_s := now - attempt.progress_at) > timeouts.timeout_for(attempt, estimates, config):
            attempt.abort(AttemptTimedOut(f"it sent nothing for {silent_s:.0f} s"))

    def _signal_for(self, attempt: Attempt) -> HealthSignal:
        replica_id = attempt.target.replica_id
        if (signal := self._signals.get(replica_id)) is None:
            signal = self._signals[replica_id] = HealthSignal(attempt.ticket.claim.fleet_id)
        return signal

    def _meter_busy(self, attempt: Attempt, now: float) -> None:
        claim, busy_s = attempt.ticket.claim, now - attempt.metered_at
        self._meter.counts(claim.fleet_id, attempt.target.replica_id).busy_slot_s += busy_s
        self._meter.key_usage(claim.fleet_id, claim.caller.key_id).slot_s += busy_s
        attempt.metered_at, attempt.duration_s = now, now - attempt.started_at


def _load_left(attempt: Attempt, estimates: LatencyEstimator, now: float) -> int:
    """Estimates the tokens left to process. An answer past its expected length gets half as many more."""
    request = attempt.request
    expected = estimates.expected_tokens(request)
    if not request.stream:
        share_left = 1 - (now - attempt.started_at) / max(1e-6, estimates.answer_s(request, expected))
        return max(1, round((request.prompt_tokens + expected) * max(0.1, share_left)))
    if attempt.first_token_at is None:
        return request.prompt_tokens + expected
    _, output_tokens = attempt.tokens
    left = expected - output_tokens if output_tokens < expected else expected // 2
    return max(1, min(left, (request.max_tokens or output_tokens + left) - output_tokens))
