"""A request's state in admission control: one claim, and a ticket for each attempt."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from enum import IntEnum

from serving.api.errors import ApiError
from serving.protocol.routing_table import Target
from serving.router.auth import Caller


class Priority(IntEnum):
    """A ticket's place in the queue. The last two are "deferred", and are served newest first."""

    NORMAL = 0
    # Its caller might leave before its answer. It follows the others of keys with up to two more slots.
    AT_RISK = 1
    # Its caller will probably leave first. It follows all others.
    TOO_LATE = 2


@dataclass(eq=False, slots=True)
class Claim:
    """What a request counts for against its key and its fleet, from its arrival to its end."""

    fleet_id: str
    caller: Caller
    # The tokens that it is expected to read and generate.
    load: int
    # Counted against the key's tokens a minute until `tokens`, what it really used, is known.
    reserved_tokens: int = 0
    prefixes: tuple[tuple[int, int], ...] = ()
    # With `prefixes`: how long a replica would take to read the whole prompt.
    read_s: float = 0
    # What it is expected to take of a replica's KV cache by its end, and what it is unlikely to exceed.
    kv_tokens: int = 0
    max_kv_tokens: int = 0
    stream: bool = False
    # What its client's headers say: how long it waits, and whether it has sent this request before.
    timeout_s: float | None = None
    is_client_retry: bool = False
    # For recognizing a retry that is not marked, and taking back its arrival.
    body_checksum: int = 0
    checked_for_retry: bool = False
    arrival_second: int = field(default_factory=lambda: int(time.time()))
    tokens: int = 0
    # Its queue time so far, in the fleet's queue and inside engines, and whether that is over the target.
    fleet_wait_s: float | None = None
    engine_wait_s: float = 0
    late: bool = False
    arrived_at: float = field(default_factory=time.monotonic)
    waiting_since: float = field(default_factory=time.monotonic)
    tried: list[str] = field(default_factory=list)
    ticket: "Ticket | None" = None
    # It has passed its key's limits and the queue's.
    admitted: bool = False
    # Redis counts it against its key.
    charged: bool = False


class Ticket:
    """A place in the queue, and then a slot."""

    def __init__(self, number: int, claim: Claim) -> None:
        self.number = number
        self.claim = claim
        self.load = claim.load
        self.result: asyncio.Future[Target] = asyncio.get_running_loop().create_future()
        self.target: Target | None = None
        # The requests on its replica when it was granted, itself included.
        self.concurrency = 1
        self.priority = Priority.NORMAL
        # What it counts for against its replica's KV cache.
        self.kv_tokens = 0
        # The part of the prompt that its replica is expected to have cached.
        self.cached_tokens = 0
        self.queued = False
        self.released = False

    def grant(self, target: Target, concurrency: int, kv_tokens: int = 0, cached_tokens: int = 0) -> None:
        self.target, self.concurrency, self.kv_tokens = target, concurrency, kv_tokens
        self.cached_tokens, self.load = cached_tokens, self.load - cached_tokens
        if not self.result.done():
            self.result.set_result(target)

    def refuse(self, error: ApiError) -> None:
        if not self.result.done():
            self.result.set_exception(error)


class OverLimit(ApiError):
    """A key is over one of its limits, or paused. More replicas would not help."""

    def __init__(self, message: str, limit: str, retry_after_s: int) -> None:
        super().__init__(429, message, code="rate_limit_exceeded", retry_after_s=max(1, retry_after_s))
        self.limit = limit


LIMIT_UNITS = {
    "concurrent": "requests at a time",
    "requests": "requests a minute",
    "tokens": "tokens a minute",
    "throttle": "requests a minute to this model, by an operator's temporary throttle",
}
# A displaced ticket had been admitted, and then lost its place in a full queue to another key.
QUEUE_REFUSALS = ("full", "displaced")


def paused(until: float) -> OverLimit:
    wait_s = math.ceil(until - time.time())
    end = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(until))
    error = OverLimit(f"An operator has paused this key on this model until {end} UTC.", "paused", wait_s)
    # OpenAI's clients ignore a longer Retry-After, and would ask again at once.
    error.final = wait_s > 60
    return error


def refusal(claim: Claim, answer: str, retry_after_s: int = 0) -> ApiError:
    if answer in QUEUE_REFUSALS:
        return ApiError(429, "The fleet's queue is full. Try again.", code="queue_full")
    limit = getattr(claim.caller.limits, answer)
    message = f"This key is limited to {limit:,} {LIMIT_UNITS[answer]}."
    never_fits = answer == "tokens" and claim.reserved_tokens > limit
    if answer == "tokens":
        message += (
            f" This request counts as {claim.reserved_tokens:,}, including the most that it may generate."
        )
    if never_fits:
        message += " Waiting will not help: lower 'max_tokens', or shorten the prompt."
    error = OverLimit(message, answer, retry_after_s)
    error.final = never_fits
    return error
