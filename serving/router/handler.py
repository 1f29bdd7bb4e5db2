"""A request's way from the queue to an answer, over as many replicas as it takes."""

import asyncio
import logging
import time
from dataclasses import dataclass

from serving.api import sse
from serving.api.errors import ApiError
from serving.router.admission.controller import AdmissionController
from serving.router.admission.tickets import Claim, OverLimit, paused
from serving.router.attempt import Attempt, Upstreams
from serving.router.auth import Caller, Route
from serving.router.client_connection import ClientConnection, ClientDisconnected
from serving.router.failures import (
    ATTEMPTS,
    AttemptMoved,
    AttemptTimedOut,
    ReplicaFailed,
    cut_short,
    given_up,
    is_busy,
    lacks_endpoint,
)
from serving.router.health.in_flight import InFlightMonitor
from serving.router.http_client import ConnectionBroken, Unreachable
from serving.router.metrics.meter import NO_REPLICA, Meter, RequestSample, count, count_time
from serving.router.request import Request
from serving.router.stream import Stream
from serving.router.stream_resume import Diverged
from serving.system.logs import about

logger = logging.getLogger(__name__)

# Before going back to a replica that has just failed it.
PAUSE_S = 0.25
# A client's next request can overtake the news that its last one has ended.
CONCURRENCY_RETRY_S = 0.04
# Times the silence that it was moved for.
GRACE_AFTER_A_MOVE = 4
# Refusals that say nothing of how long a request waits.
NEVER_QUEUED = ("queue_full", "no_replicas", "no_healthy_replica")
# With no limit of its own, an answer sets aside at most this share of its key's tokens.
UNLIMITED_SHARE = 0.1


@dataclass(frozen=True)
class Router:
    """What one process's requests share."""

    admission: AdmissionController
    meter: Meter
    monitor: InFlightMonitor
    upstreams: Upstreams


class RequestHandler:
    def __init__(
        self, router: Router, client: ClientConnection, caller: Caller, route: Route, request: Request
    ):
        self._router, self._client, self._route, self._request = router, client, route, request
        expected = router.monitor.estimates[route.fleet_id].expected_tokens(request)
        reserved_tokens = 0
        if caller.limits and caller.limits.tokens:
            unlimited = min(expected, int(caller.limits.tokens * UNLIMITED_SHARE))
            reserved_tokens = request.prompt_tokens + (
                unlimited if request.max_tokens is None else request.max_tokens
            )
        self._claim = Claim(
            route.fleet_id, caller, request.prompt_tokens + expected, reserved_tokens, request.prefixes
        )
        self._stream = Stream(request) if request.stream else None
        self._second = int(time.time())
        self._attempt: Attempt | None = None
        self._failed: list[tuple[Attempt, Exception]] = []
        self._queue_s: float | None = None
        self._first_token_at: float | None = None

    async def run(self) -> None:
        router = self._router
        router.meter.count_arrivals(self._route.fleet_id, self._second, 1)
        router.meter.key_arrivals[self._route.fleet_id, self._claim.caller.key_id] += 1
        error: str | None = "router_failed"
        try:
            content = await self._answer()
            error = None
        except ApiError as refusal:
            error = _label(refusal)
            raise
        except (asyncio.CancelledError, ClientDisconnected):
            error = "hung_up"
            raise
        finally:
            router.admission.close(self._claim)
            self._meter(error)
            if logger.isEnabledFor(logging.INFO):
                self._log(error)
        # The slot is free by now, however slowly the client reads.
        if self._stream:
            await self._client.write(sse.frame(*self._stream.last_events()), more=False)
        else:
            await self._client.reply(200, content)

    async def _answer(self) -> bytes:
        if self._route.paused_until and time.time() < self._route.paused_until:
            raise paused(self._route.paused_until)
        if self._route.switched_off:
            message = f"The decision in force gives {self._route.name} no replicas."
            raise ApiError(503, message, code="no_replicas")
        admission, monitor, stream = self._router.admission, self._router.monitor, self._stream
        while True:
            is_first = self._attempt is None
            attempt = self._attempt = await self._take_slot()
            if is_first:
                self._router.meter.count_placed(self._route.fleet_id)
            table = admission.routing_table(self._route.fleet_id)
            if stream and table.takes_seeds:
                self._request.add_seed()
            pulse = self._router.meter.pulses[self._route.fleet_id]
            pulse.admitted += 1
            if not self._failed and attempt.started_at - self._claim.arrived_at > table.rules.queue_target_s:
                pulse.late += 1
            monitor.begin(attempt)
            try:
                key = attempt.target.key or table.upstream_keys.get(attempt.target.url, "")
                return await attempt.run(key, monitor.first_token)
            except (Unreachable, ConnectionBroken, ReplicaFailed) as error:
                failure: Exception = error.with_traceback(None)
            except Diverged:
                raise cut_short(
                    "Another did not repeat what had been sent. A seed, or temperature 0, makes it likely to."
                ) from None
            except OSError as error:
                raise ApiError(503, f"The site cannot open a connection: {error.strerror}.") from None
            finally:
                monitor.end(attempt)
                self._first_token_at = self._first_token_at or attempt.first_token_at
            self._note_failure(attempt, failure)
            if stream and stream.is_whole:
                return b""
            await self._prepare_retry(attempt, failure)

    async def _take_slot(self) -> Attempt:
        admission, claim = self._router.admission, self._claim
        try:
            target = await (ticket := admission.enqueue(claim)).result
        except OverLimit as refusal:
            if refusal.limit != "concurrent":
                raise
            admission.release(claim)
            await asyncio.sleep(CONCURRENCY_RETRY_S)
            target = await (ticket := admission.enqueue(claim)).result
        attempt = Attempt(self._router.upstreams, self._client, self._request, self._stream, ticket, target)
        if self._queue_s is None or not any(earlier.reached for earlier, _ in self._failed):
            self._queue_s = attempt.started_at - claim.arrived_at
        for earlier, failure in self._failed:
            if isinstance(failure, AttemptMoved):
                attempt.grace_s = GRACE_AFTER_A_MOVE * (earlier.metered_at - earlier.progress_at)
        self._client.routing_headers = (
            (b"x-fleetops-replica", target.replica_id.encode()),
            (b"x-fleetops-queue-ms", b"%d" % round(self._queue_s * 1000)),
        )
        return attempt

    def _note_failure(self, attempt: Attempt, failure: Exception) -> None:
        router, replica_id = self._router, attempt.target.replica_id
        logger.warning("Replica %s: %s", replica_id, failure, extra=about(self._client.request_id))
        router.meter.tally(self._route.fleet_id, replica_id).faults += 1
        router.monitor.note_failure(attempt, str(failure))
        if isinstance(failure, Unreachable):
            router.admission.mark_unreachable(replica_id)
        router.admission.release(self._claim)
        self._failed.append((attempt, failure))

    async def _prepare_retry(self, attempt: Attempt, failure: Exception) -> None:
        claim, stream = self._claim, self._stream
        claim.tried = sorted({*claim.tried, attempt.target.replica_id})
        targets = self._router.admission.routing_table(claim.fleet_id).targets
        tried_all = all(target.replica_id in claim.tried for target in targets)
        # A replica that never had the request has cost it nothing but time.
        if attempt.reached:
            claim.waiting_since = time.monotonic()
            attempts = sum(earlier.reached for earlier, _ in self._failed)
            if attempts >= ATTEMPTS or (tried_all and lacks_endpoint(failure)):
                last = cut_short("No attempt to go on succeeded.")
                raise last if self._client.streaming else given_up(failure, self._request)
        if stream:
            if not stream.transcript.comparable:
                raise cut_short("What had been sent cannot be compared with another answer.")
            stream.start_again()
        if tried_all:
            await asyncio.sleep(PAUSE_S)

    def _log(self, error: str | None) -> None:
        facts = about(
            self._client.request_id,
            fleet=self._route.name,
            key=self._claim.caller.key_id,
            replica=self._attempt and self._attempt.target.replica_id,
            error=error,
            queue_ms=self._queue_s and round(1000 * self._queue_s),
            ms=round(1000 * (time.monotonic() - self._claim.arrived_at)),
            tokens=self._claim.tokens,
        )
        logger.info("POST /v1%s", self._request.path, extra=facts)

    def _meter(self, error: str | None) -> None:
        meter, claim, attempt = self._router.meter, self._claim, self._attempt
        tally = meter.tally(claim.fleet_id, attempt.target.replica_id if attempt else NO_REPLICA)
        use, elapsed_s = meter.use(claim.fleet_id, claim.caller.key_id), time.monotonic() - claim.arrived_at
        if error:
            count(tally.errors, error)
        if error == "key_limit":
            # More replicas would not have let it in, so it is no part of the fleet's demand.
            meter.count_arrivals(claim.fleet_id, self._second, -1)
            use.limited += 1
            return
        use.requests += 1
        if error:
            count(use.errors, error)
        else:
            use.answered += 1
        target_s = self._router.admission.routing_table(claim.fleet_id).rules.queue_target_s
        if attempt is None:
            if error == "hung_up" and elapsed_s <= target_s:
                # It was never owed a slot, so no replica is started for it.
                meter.pulses[claim.fleet_id].arrived -= 1
            else:
                meter.pulses[claim.fleet_id].late += 1
        if attempt is None and error in NEVER_QUEUED:
            tally.refused += 1
            tally.late += 1
            return
        # A request that never got a slot counts with the time that it waited.
        queue_s = elapsed_s if self._queue_s is None else self._queue_s
        count_time(tally.queue_times, queue_s)
        tally.queue_s += queue_s
        tally.admitted += attempt is not None
        tally.late += queue_s > target_s or (attempt is None and error != "hung_up")
        if self._first_token_at:
            count_time(tally.first_tokens, first_token_s := self._first_token_at - claim.arrived_at)
            tally.first_token_s += first_token_s
        if attempt is None or not (error in (None, "hung_up") or self._first_token_at):
            return
        read, written = attempt.tokens
        claim.tokens = read + written
        tally.prompt_tokens += read
        tally.completion_tokens += written
        use.prompt_tokens += read
        use.completion_tokens += written
        if error is None:
            count_time(tally.latencies, elapsed_s)
            tally.latency_s += elapsed_s
            self._note_answer(attempt, read, written)

    def _note_answer(self, attempt: Attempt, read: int, written: int) -> None:
        router, fleet_id = self._router, self._route.fleet_id
        router.monitor.answered(attempt, read, written)
        for earlier, failure in self._failed:
            if _is_to_blame(earlier, failure, attempt):
                router.monitor.blame(earlier)
        if not attempt.stalled and (lot := router.meter.draw_lot(fleet_id)) is not None:
            first_at, started_at = attempt.first_token_at, attempt.started_at
            first_ms = round((first_at - started_at) * 1000) if first_at else None
            service_ms = round(_took_s(attempt) * 1000)
            service = RequestSample(
                lot, self._second, read, written, first_ms, service_ms, attempt.ticket.concurrency
            )
            router.meter.sample(fleet_id, service)


def _is_to_blame(earlier: Attempt, failure: Exception, answered: Attempt) -> bool:
    if earlier.target == answered.target or is_busy(failure):
        return False
    if isinstance(failure, AttemptTimedOut):
        # If the next replica took as long, the request was merely a long one.
        return earlier.first_token_at is not None or _took_s(answered) < _took_s(earlier) / 2
    return not isinstance(failure, AttemptMoved)


def _took_s(attempt: Attempt) -> float:
    return attempt.metered_at - attempt.started_at


def _label(refusal: ApiError) -> str:
    """One of a few words: a replica's own codes are not the router's to store."""
    if isinstance(refusal, OverLimit):
        return "key_limit"
    if refusal.status < 500 and refusal.status != 429:
        return "bad_request"
    return refusal.code or "router_failed"
