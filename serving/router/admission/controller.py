"""One router's places in the queues and holds on slots, which Redis counts across all routers."""

import asyncio
import logging
import math
import time

from redis import RedisError

from serving.api.errors import ApiError
from serving.protocol.replica_flags import ReplicaFlag
from serving.protocol.routing_table import RoutingTable, Target, decode, published_forms
from serving.router.admission.fallback import admit_locally
from serving.router.admission.local_state import LocalState
from serving.router.admission.redis_client import AdmissionClient, Call, Registration, Reply, open_client
from serving.router.admission.tickets import Claim, Ticket

logger = logging.getLogger(__name__)

RECONNECT_S = 0.2
# A slot that nobody here waits for is given back with the next call, or after this long.
LINGER_S = 0.001
UNREACHABLE_S = 2
HELD_UP_S = 1
UNKNOWN = RoutingTable()


class AdmissionController:
    """One task makes the calls, one at a time, each with all that has happened since the last."""

    def __init__(self, redis_url: str) -> None:
        self._redis_url = redis_url
        self._books = LocalState()
        # As Redis last told them.
        self.evacuated: set[str] = set()
        self._out: set[str] = set()
        self._rotations: dict[str, RoutingTable] = {}
        self._targets: dict[str, Target] = {}
        self._version = -1
        self._routers = 1

        self._unreachable_until: dict[str, float] = {}
        self._next_call = Call()
        self._name = ""
        self._alone = False
        self._closing = False
        self._due = asyncio.Event()
        self._lingering = False
        self._heartbeat_at, self._held_up_at = time.monotonic(), -math.inf

    def rotation(self, fleet_id: str) -> RoutingTable:
        return self._rotations.get(fleet_id, UNKNOWN)

    def join(self, claim: Claim) -> Ticket:
        """The ticket is answered with a replica that has a slot for it, or with a refusal."""
        self._wake()
        return self._books.join(claim)

    def release(self, claim: Claim) -> None:
        """Gives up the claim's place or slot."""
        self._books.release(claim)
        self._wake()

    def close(self, claim: Claim) -> None:
        self._books.close(claim)
        self._wake(soon=not self._books.waiting)

    def reweigh(self, ticket: Ticket, load: int) -> None:
        self._books.reweigh(ticket, load)
        self._wake(soon=True)

    def pass_over(self, replica_id: str) -> None:
        """For a moment, and on every router: a dead replica always looks least busy."""
        if not self._alone:
            self._next_call.unreachable.append(replica_id)
        self._unreachable_until[replica_id] = time.monotonic() + UNREACHABLE_S

    def heartbeat(self, evidence: str) -> None:
        now, call = time.monotonic(), self._next_call
        if now - self._heartbeat_at > HELD_UP_S:
            self._held_up_at = now
        self._heartbeat_at = now
        for ticket in self._books.waiting.values():
            rotation = self.rotation(ticket.claim.fleet_id)
            if rotation.down:
                ticket.refuse(ApiError(503, "None of the fleet's replicas works.", code="no_healthy_replica"))
            elif now - ticket.claim.waiting_since > (wait_s := rotation.rules.max_wait_s):
                message = f"For {wait_s:g} s the fleet's replicas were all busy, or none was ready."
                ticket.refuse(ApiError(503, message, code="queue_timeout"))
        self._unreachable_until = {name: end for name, end in self._unreachable_until.items() if end > now}
        call.evidence, call.heartbeat = evidence or call.evidence, True
        self._wake()

    def stop(self) -> None:
        """Makes `run` return, after one last call."""
        self._closing = True
        self._due.set()

    async def run(self) -> None:
        warned = False
        while not self._closing:
            try:
                async with open_client(self._redis_url, self._due.set) as link:
                    await self._register(link)
                    warned = False
                    while await self._call_when_due(link):
                        pass
            except Exception as error:
                if isinstance(error, TimeoutError) and self._has_just_been_held_up():
                    continue
                if not warned:
                    unforeseen = not isinstance(error, RedisError | OSError)
                    cause = str(error) or "it does not answer"
                    logger.warning("Serving on without Redis: %s", cause, exc_info=unforeseen)
                warned = self._alone = True
                self._wake()
                await asyncio.sleep(RECONNECT_S)

    def _has_just_been_held_up(self) -> bool:
        """Then it was this process that did not answer in time, and not Redis."""
        now = time.monotonic()
        return now - self._heartbeat_at > HELD_UP_S or now - self._held_up_at < HELD_UP_S

    def _wake(self, *, soon: bool = False) -> None:
        if not soon and not self._alone:
            self._due.set()
        elif not self._lingering:
            self._lingering = True
            asyncio.get_running_loop().call_later(LINGER_S, self._stop_lingering)

    def _stop_lingering(self) -> None:
        self._lingering = False
        if self._alone:
            self._admit_alone()
        elif self._books.has_news:
            self._due.set()

    async def _register(self, link: AdmissionClient) -> None:
        rotations = {name: published_forms(each) for name, each in self._rotations.items()}
        registration = Registration(self._name, self._routers if self._name else 0, rotations)
        self._name, self._alone, self._next_call = link.name, False, Call()
        self._books.start_over()
        await self._call(link, Call(heartbeat=True, registration=registration))

    async def _call_when_due(self, link: AdmissionClient) -> bool:
        await self._due.wait()
        self._due.clear()
        call, self._next_call = self._next_call, Call()
        call.version, call.leaving = self._version, self._closing
        return await self._call(link, call) and not call.leaving

    async def _call(self, link: AdmissionClient, call: Call) -> bool:
        """False if Redis no longer knows this router."""
        books = self._books
        books.tell(call)
        if call.heartbeat:
            call.fleets.update(ticket.claim.fleet_id for ticket in books.waiting.values())
        reply = await link.call(call)
        if reply.forgotten:
            return False
        self._learn(reply)
        books.hear(call, reply, self._target)
        if books.has_news:
            self._wake(soon=True)
        return True

    def _learn(self, reply: Reply) -> None:
        if reply.rotations is not None:
            self._version = reply.version
            self._rotations = dict(zip(reply.rotations[::2], map(decode, reply.rotations[1::2]), strict=True))
            self._targets = {
                each.replica_id: each for fleet in self._rotations.values() for each in fleet.targets
            }
            # A replica may have come, for whoever waits.
            self._next_call.heartbeat = True
            self._wake()
        if reply.marks is not None and reply.routers is not None:
            marks = [mark.split() for mark in reply.marks]
            self.evacuated = {
                replica_id for mark, replica_id in marks if mark in (ReplicaFlag.EVACUATED, ReplicaFlag.HELD)
            }
            self._out = self.evacuated | {replica_id for mark, replica_id in marks if mark == ReplicaFlag.OUT}
            self._routers = max(1, reply.routers)

    def _target(self, replica_id: str) -> Target:
        # It may have left the rotation since the grant. The attempt then finds no server, and is made again.
        return self._targets.get(replica_id) or Target(replica_id, "", "", 0)

    def _admit_alone(self) -> None:
        books, out = self._books, self._out | set(self._unreachable_until)
        books.forget_what_was_told()
        self.evacuated = set()
        for fleet_id in {ticket.claim.fleet_id for ticket in books.waiting.values()}:
            tickets = (ticket for ticket in books.tickets.values() if ticket.claim.fleet_id == fleet_id)
            admit_locally(tickets, self.rotation(fleet_id), out, self._routers)
        books.note_grants_made_alone()
