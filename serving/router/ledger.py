"""One router's places in the queues and holds on slots, which Redis counts across all routers."""

import asyncio
import itertools
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files

from redis import RedisError
from redis.asyncio import Redis

from serving.api.errors import ApiError
from serving.router.meter import Meter
from serving.router.rotation import HOLDS, QUEUE, ROTATION, Target

logger = logging.getLogger(__name__)

HEARTBEAT_S = 1
POLL_S = 0.01
RECONNECT_S = 0.2
# Long enough for the control loop to take a dead replica out of rotation.
SUSPECT_S = 3


@dataclass(frozen=True)
class Limits:
    queue_length: int = 1000
    wait_s: float = 120
    lease_s: int = 10


@dataclass
class Claim:
    fleet_id: str
    arrived_at: float
    answered: asyncio.Event
    target: Target | None = None
    joined: bool = False
    metered_at: float = 0

    @property
    def key(self) -> str:
        return HOLDS + self.target.replica_id if self.target else QUEUE + self.fleet_id


class Ledger:
    """Every place is a lease that the heartbeat renews, so a lost message or a dead router leaks nothing.

    One task makes all the calls, with whatever is waiting, so they reach Redis in order.
    """

    def __init__(self, redis: Redis, meter: Meter, limits: Limits) -> None:
        self._script = redis.register_script(files(__package__).joinpath("ledger.lua").read_text())
        self._meter = meter
        self._limits = limits
        self._router_id = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._claims: dict[str, Claim] = {}
        self._waiting: dict[str, Claim] = {}
        self._dropped: list[tuple[str, str]] = []
        self._suspects: set[str] = set()
        self._changed = asyncio.Event()
        self._closing = False

    @asynccontextmanager
    async def slot(self, fleet_id: str, arrived_at: float) -> AsyncIterator[Target]:
        """Wait in the fleet's queue, in order of arrival, and hold a slot on its least busy replica."""
        ticket = f"{self._router_id}:{next(self._numbers):012d}"
        claim = self._claims[ticket] = self._waiting[ticket] = Claim(fleet_id, arrived_at, asyncio.Event())
        self._changed.set()
        try:
            yield await self._granted(claim)
        finally:
            del self._claims[ticket]
            self._waiting.pop(ticket, None)
            self._dropped.append((claim.key, ticket))
            self._meter_busy(claim)
            self._changed.set()

    def suspect(self, replica_id: str) -> None:
        """Have all routers pass over a replica for a moment: a dead one always looks least busy."""
        self._suspects.add(replica_id)

    def close(self) -> None:
        """Make `run` return, after one last call."""
        self._closing = True
        self._changed.set()

    async def run(self) -> None:
        heartbeat_at = 0.0
        reachable = True
        while True:
            last_call = self._closing
            self._changed.clear()
            heartbeat = last_call or time.monotonic() >= heartbeat_at
            try:
                await self._exchange(renew=heartbeat)
                if heartbeat:
                    heartbeat_at = time.monotonic() + HEARTBEAT_S
                    await self._flush_meter()
                reachable = True
            except RedisError as error:
                if reachable:
                    logger.warning("Requests wait until Redis answers: %s", error)
                reachable, heartbeat_at = False, 0
                await asyncio.sleep(RECONNECT_S)
            if last_call:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_S if self._waiting else heartbeat_at - time.monotonic()):
                    await self._changed.wait()

    async def _granted(self, claim: Claim) -> Target:
        try:
            async with asyncio.timeout(self._limits.wait_s):
                await claim.answered.wait()
        except TimeoutError:
            message = f"For {self._limits.wait_s:g} s the fleet's replicas were all busy, or none was ready."
            raise ApiError(503, message, code="queue_timeout") from None
        if claim.target is None:
            raise ApiError(429, "The fleet's queue is full. Try again.", code="queue_full")
        return claim.target

    async def _exchange(self, *, renew: bool) -> None:
        renewed = [item for item in self._claims.items() if item[1].joined] if renew else []
        joining = [item for item in self._waiting.items() if not item[1].joined]
        call = {
            "router": self._router_id,
            "renew": [(claim.key, ticket, repr(claim.arrived_at)) for ticket, claim in renewed],
            "join": [(claim.key, ticket, repr(claim.arrived_at)) for ticket, claim in joining],
            "drop": self._dropped,
            "suspect": list(self._suspects),
            "waiting": list({claim.fleet_id for claim in self._waiting.values()}),
            "lease_s": self._limits.lease_s,
            "queue_limit": self._limits.queue_length,
            "suspect_s": SUSPECT_S,
            "rotation": ROTATION,
            "queue": QUEUE,
            "holds": HOLDS,
        }
        self._dropped, self._suspects = [], set()
        for _, claim in joining:
            claim.joined = True
        for ticket, granted in await self._script(args=[json.dumps(call)]):
            self._answer(ticket, Target(**json.loads(granted)) if granted else None)

    def _answer(self, ticket: str, target: Target | None) -> None:
        if claim := self._waiting.pop(ticket, None):
            claim.target, claim.joined, claim.metered_at = target, bool(target), time.monotonic()
            claim.answered.set()
        elif target:
            # The client left while the call was under way.
            self._dropped.append((HOLDS + target.replica_id, ticket))

    async def _flush_meter(self) -> None:
        for claim in self._claims.values():
            self._meter_busy(claim)
        await self._meter.flush()

    def _meter_busy(self, claim: Claim) -> None:
        if claim.target:
            now = time.monotonic()
            self._meter.count_busy(claim.fleet_id, now - claim.metered_at)
            claim.metered_at = now
