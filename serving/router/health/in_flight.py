"""Watches a router's attempts: keeps their load current, ends the overdue, and gathers evidence."""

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

PACES_A_ROUND = 4
# After a longer pause the silence was this process's own.
LONGEST_ROUND_S = 2


class InFlightMonitor:
    def __init__(self, ledger: AdmissionController, meter: Meter) -> None:
        self.habits: defaultdict[str, LatencyEstimator] = defaultdict(LatencyEstimator)
        self._name = secrets.token_hex(8)
        self._ledger = ledger
        self._meter = meter
        self._attempts: set[Attempt] = set()
        self._evidence: dict[str, HealthSignal] = {}
        self._round_at = time.monotonic()

    def begin(self, attempt: Attempt) -> None:
        self._attempts.add(attempt)
        self.habits[attempt.ticket.claim.fleet_id].learn_prompt(attempt.request)

    def first_token(self, attempt: Attempt) -> None:
        habits, now = self.habits[attempt.ticket.claim.fleet_id], time.monotonic()
        habits.learn_reading(attempt.request, now - attempt.started_at)
        self._ledger.reweigh(attempt.ticket, _load_left(attempt, habits, now))

    def end(self, attempt: Attempt) -> None:
        self._attempts.discard(attempt)
        self._meter_busy(attempt, time.monotonic())
        pulse = self._meter.pulses[attempt.ticket.claim.fleet_id]
        took_s = attempt.metered_at - attempt.started_at
        pulse.answered += 1
        pulse.service_s += took_s
        pulse.service_squares += took_s * took_s
        # Even with nothing to say, it tells the keeper that the request is no longer in hand.
        self._about(attempt).progressed |= (
            bool(attempt.first_token_at) and attempt.events > attempt.heard_events
        )

    def answered(self, attempt: Attempt, read: int, written: int) -> None:
        evidence = self._about(attempt)
        evidence.progressed = True
        evidence.answered += 1
        if not attempt.stalled:
            seconds = attempt.metered_at - attempt.started_at
            self.habits[evidence.fleet_id].learn(attempt.request, written, seconds)
            if len(evidence.paces) < PACES_A_ROUND:
                evidence.paces.append(LatencySample(seconds, read, written, attempt.ticket.company))
            elif (place := int(random.random() * evidence.answered)) < PACES_A_ROUND:
                evidence.paces[place] = LatencySample(seconds, read, written, attempt.ticket.company)

    def doubt(self, attempt: Attempt, cause: str) -> None:
        self._about(attempt).doubt = cause

    def blame(self, attempt: Attempt) -> None:
        """Another replica has answered the request, so the fault was not the client's."""
        self._about(attempt).blamed_s.append(time.monotonic() - attempt.metered_at)

    def make_round(self) -> str:
        """Returns the evidence since the last round, if there is any."""
        now = time.monotonic()
        paused, self._round_at = now - self._round_at > LONGEST_ROUND_S, now
        for attempt in self._attempts:
            self._meter_busy(attempt, now)
            if attempt.target.replica_id in self._ledger.evacuated:
                attempt.move(AttemptMoved("it was taken out of rotation"))
            elif attempt.exchange.awaits_client or paused:
                attempt.heard_at, attempt.stalled = now, True
            else:
                self._examine(attempt, now)
        evidence, self._evidence = self._evidence, {}
        return msgspec.json.encode(HealthReport(self._name, evidence)).decode() if evidence else ""

    def _examine(self, attempt: Attempt, now: float) -> None:
        evidence = self._about(attempt)
        habits, rules = self.habits[evidence.fleet_id], self._ledger.rotation(evidence.fleet_id).rules
        self._ledger.reweigh(attempt.ticket, _load_left(attempt, habits, now))
        evidence.in_hand += 1
        if attempt.first_token_at and attempt.events > attempt.heard_events:
            attempt.heard_at, attempt.heard_events, evidence.progressed = now, attempt.events, True
        timeouts.explain(evidence, attempt, habits)
        if (silent_s := now - attempt.heard_at) > timeouts.longest_s(attempt, habits, rules):
            attempt.move(AttemptTimedOut(f"it sent nothing for {silent_s:.0f} s"))

    def _about(self, attempt: Attempt) -> HealthSignal:
        replica_id = attempt.target.replica_id
        if (evidence := self._evidence.get(replica_id)) is None:
            evidence = self._evidence[replica_id] = HealthSignal(attempt.ticket.claim.fleet_id)
        return evidence

    def _meter_busy(self, attempt: Attempt, now: float) -> None:
        claim, busy_s = attempt.ticket.claim, now - attempt.metered_at
        self._meter.tally(claim.fleet_id, attempt.target.replica_id).busy_slot_s += busy_s
        self._meter.use(claim.fleet_id, claim.caller.key_id).slot_s += busy_s
        attempt.metered_at = now


def _load_left(attempt: Attempt, habits: LatencyEstimator, now: float) -> int:
    """The tokens still to be read and written. An answer that has run past its estimate has as long again."""
    request = attempt.request
    likely = habits.likely_tokens(request)
    if not request.stream:
        share_left = 1 - (now - attempt.started_at) / max(1e-6, habits.answer_s(request, likely))
        return max(1, round((request.prompt_tokens + likely) * max(0.1, share_left)))
    if attempt.first_token_at is None:
        return request.prompt_tokens + likely
    _, written = attempt.tokens
    left = likely - written if written < likely else likely // 2
    return max(1, min(left, (request.max_tokens or written + left) - written))
