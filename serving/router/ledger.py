"""One router's places in the queues and holds on slots, which Redis counts across all routers."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict

from redis import RedisError

from serving.api.errors import ApiError
from serving.router.alone import admit_alone
from serving.router.claims import LIMIT_WORDS, QUEUE_REFUSALS, Claim, Ticket, refusal
from serving.router.link import Call, Joining, Link, Registration, Reply, open_link
from serving.router.marks import Mark
from serving.router.rotation import Rotation, Target, decode, published_forms

logger = logging.getLogger(__name__)

RECONNECT_S = 0.2
# A slot that nobody here waits for is given back with the next call, or after this long.
LINGER_S = 0.001
UNREACHABLE_S = 2
UNKNOWN = Rotation()


class Ledger:
    """One task makes the calls, one at a time, each with all that has happened since the last.

    Counts are worked out only while a call is built, when none is under way, so no answer can cross them.
    """

    def __init__(self, redis_url: str) -> None:
        self.evacuated: set[str] = set()
        self._redis_url = redis_url
        self._rotations: dict[str, Rotation] = {}
        self._targets: dict[str, Target] = {}
        self._version = -1
        self._routers = 1
        self._out: set[str] = set()
        self._unreachable_until: dict[str, float] = {}

        self._numbers = itertools.count()
        self._claims: set[Claim] = set()
        self._tickets: dict[int, Ticket] = {}
        self._waiting: dict[int, Ticket] = {}
        # What the next call will tell.
        self._joining: list[Ticket] = []
        self._given_up: list[Ticket] = []
        self._closed: list[Claim] = []
        self._changes: defaultdict[str, int] = defaultdict(int)
        self._spent: defaultdict[str, int] = defaultdict(int)
        self._unreachable: list[str] = []
        self._evidence = ""
        self._heartbeat_due = True

        self._name = ""
        self._alone = False
        self._closing = False
        self._due = asyncio.Event()
        self._timer: asyncio.Handle | None = None

    def rotation(self, fleet_id: str) -> Rotation:
        return self._rotations.get(fleet_id, UNKNOWN)

    def join(self, claim: Claim) -> Ticket:
        """The ticket is answered with a replica that has a slot for it, or with a refusal."""
        ticket = claim.ticket = Ticket(next(self._numbers), claim)
        self._claims.add(claim)
        self._tickets[ticket.number] = self._waiting[ticket.number] = ticket
        self._joining.append(ticket)
        self._wake()
        return ticket

    def release(self, claim: Claim) -> None:
        """Gives up the claim's place or slot."""
        if ticket := claim.ticket:
            claim.ticket, ticket.given_up = None, True
            self._waiting.pop(ticket.number, None)
            self._given_up.append(ticket)
            self._wake(soon=not self._waiting)

    def close(self, claim: Claim) -> None:
        self.release(claim)
        self._claims.discard(claim)
        self._closed.append(claim)
        self._wake(soon=True)

    def reweigh(self, ticket: Ticket, load: int, *, at_once: bool = False) -> None:
        if ticket.target and not ticket.given_up:
            self._changes[f"load {ticket.target.replica_id}"] += load - ticket.load
            ticket.load = load
            if at_once:
                self._wake(soon=True)

    def pass_over(self, replica_id: str) -> None:
        """For a moment, and on every router: a dead replica always looks least busy."""
        self._unreachable.append(replica_id)
        self._unreachable_until[replica_id] = time.monotonic() + UNREACHABLE_S

    def heartbeat(self, evidence: str) -> None:
        now = time.monotonic()
        for ticket in self._waiting.values():
            rotation = self.rotation(ticket.claim.fleet_id)
            if rotation.down:
                ticket.refuse(ApiError(503, "None of the fleet's replicas works.", code="no_healthy_replica"))
            elif now - ticket.claim.waiting_since > (wait_s := rotation.rules.max_wait_s):
                message = f"For {wait_s:g} s the fleet's replicas were all busy, or none was ready."
                ticket.refuse(ApiError(503, message, code="queue_timeout"))
        self._unreachable_until = {name: end for name, end in self._unreachable_until.items() if end > now}
        self._evidence, self._heartbeat_due = evidence or self._evidence, True
        self._wake()

    def stop(self) -> None:
        """Makes `run` return, after one last call."""
        self._closing = True
        self._due.set()

    async def run(self) -> None:
        warned = False
        while not self._closing:
            try:
                async with open_link(self._redis_url, self._due.set) as link:
                    self._alone = False
                    await self._call(link, self._register(link))
                    warned = False
                    while await self._call_when_due(link):
                        pass
            except Exception as error:
                if not warned:
                    cause, unforeseen = (
                        str(error) or "it does not answer",
                        not isinstance(error, RedisError | OSError),
                    )
                    logger.warning("Serving on without Redis: %s", cause, exc_info=unforeseen)
                warned = self._alone = True
                self._wake()
                await asyncio.sleep(RECONNECT_S)

    def _wake(self, *, soon: bool = False) -> None:
        if not soon and not self._alone:
            self._due.set()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(LINGER_S, self._timer_rings)

    def _timer_rings(self) -> None:
        self._timer = None
        if self._alone:
            self._admit_alone()
        elif self._given_up or self._closed or self._changes:
            self._due.set()

    async def _call_when_due(self, link: Link) -> bool:
        await self._due.wait()
        self._due.clear()
        call = Call(version=self._version, leaving=self._closing)
        return await self._call(link, call) and not call.leaving

    async def _call(self, link: Link, call: Call) -> bool:
        """False if Redis no longer knows this router."""
        self._settle(call)
        joined, now = [ticket for ticket in self._joining if not ticket.given_up], time.monotonic()
        self._joining = []
        for ticket in joined:
            ticket.queued = True
            call.join.append(_joining(ticket, now))
            call.fleets.add(ticket.claim.fleet_id)
        if self._heartbeat_due:
            call.heartbeat = True
            call.fleets.update(ticket.claim.fleet_id for ticket in self._waiting.values())
        call.changes, call.spent, call.unreachable = self._changes, self._spent, self._unreachable
        self._changes, self._spent, self._unreachable = defaultdict(int), defaultdict(int), []
        call.evidence, self._evidence, self._heartbeat_due = self._evidence, "", False

        reply = await link.call(call)
        if reply.forgotten:
            return False
        for ticket, sent in zip(joined, call.join, strict=True):
            ticket.claim.admitted = True
            ticket.claim.charged |= sent.limits is not None
        self._learn(reply)
        for number in call.leave:
            if self._tickets[number].target is None:
                del self._tickets[number]
        return True

    def _settle(self, call: Call) -> None:
        """Takes back the counts of what has ended."""
        for ticket in self._given_up:
            call.fleets.add(ticket.claim.fleet_id)
            if ticket.queued:
                # Its grant may be on the way, so it is known until the reply.
                ticket.queued = False
                call.leave.append(ticket.number)
            elif self._tickets.pop(ticket.number, None):
                self._count_hold(ticket, -1)
        for claim in self._closed:
            self._count_charge(claim, -1)
            if claim.tokens and claim.caller.limits and claim.caller.limits.tokens:
                self._spent[claim.caller.key_id] += claim.tokens
        self._given_up.clear()
        self._closed.clear()

    def _count_hold(self, ticket: Ticket, sign: int) -> None:
        if ticket.target:
            self._changes[f"held {ticket.target.replica_id}"] += sign
            self._changes[f"load {ticket.target.replica_id}"] += sign * ticket.load
            self._changes[f"running {ticket.claim.fleet_id} {ticket.claim.caller.key_id}"] += sign

    def _count_charge(self, claim: Claim, sign: int) -> None:
        if claim.charged:
            self._changes[f"open {claim.caller.key_id}"] += sign
            self._changes[f"set-aside {claim.caller.key_id}"] += sign * claim.set_aside

    def _learn(self, reply: Reply) -> None:
        earlier_targets = self._targets
        if reply.rotations is not None:
            self._version = reply.version
            self._rotations = dict(zip(reply.rotations[::2], map(decode, reply.rotations[1::2]), strict=True))
            self._targets = {
                each.replica_id: each for fleet in self._rotations.values() for each in fleet.targets
            }
            # A replica may have come, for whoever waits.
            self._heartbeat_due = True
            self._wake()
        if reply.marks is not None and reply.routers is not None:
            marks = [mark.split() for mark in reply.marks]
            self.evacuated = {replica_id for mark, replica_id in marks if mark == Mark.EVACUATED}
            self._out = self.evacuated | {replica_id for mark, replica_id in marks if mark == Mark.OUT}
            self._routers = max(1, reply.routers)
        for number, verdict, figure in reply.answers:
            ticket = self._tickets[number]
            ticket.queued = False
            self._waiting.pop(number, None)
            if verdict in LIMIT_WORDS or verdict in QUEUE_REFUSALS:
                if verdict != "displaced":
                    ticket.claim.admitted = ticket.claim.charged = False
                ticket.refuse(refusal(ticket.claim, verdict, figure))
                continue
            if target := self._targets.get(verdict) or earlier_targets.get(verdict):
                ticket.grant(target, figure)
            else:
                # It came and went between two calls. The attempt finds no server there, and is made again.
                ticket.grant(Target(verdict, "", "", 0), figure)
            if ticket.given_up:
                self._given_up.append(ticket)
                self._wake()

    def _register(self, link: Link) -> Call:
        """A first call, which says all that this router holds and waits for."""
        call = Call()
        rotations = {name: published_forms(each) for name, each in self._rotations.items()}
        call.registration = Registration(self._name, self._routers if self._name else 0, rotations)
        self._name, self._heartbeat_due = link.name, True
        self._drop_the_ended(call)
        for ticket in self._tickets.values():
            ticket.queued = False
            self._count_hold(ticket, 1)
        for claim in self._claims:
            claim.charged = claim.admitted and claim.caller.limits is not None
            self._count_charge(claim, 1)
        self._joining = list(self._waiting.values())
        return call

    def _drop_the_ended(self, call: Call) -> None:
        self._settle(call)
        call.leave.clear()
        self._changes.clear()
        self._tickets = {number: ticket for number, ticket in self._tickets.items() if not ticket.given_up}

    def _admit_alone(self) -> None:
        self._drop_the_ended(Call())
        self._joining, self._unreachable, self.evacuated = [], [], set()
        self._spent.clear()
        for fleet_id in {ticket.claim.fleet_id for ticket in self._waiting.values()}:
            tickets = (ticket for ticket in self._tickets.values() if ticket.claim.fleet_id == fleet_id)
            admit_alone(
                tickets, self.rotation(fleet_id), self._out | set(self._unreachable_until), self._routers
            )
        for ticket in self._waiting.values():
            ticket.claim.admitted |= ticket.target is not None
        self._waiting = {number: ticket for number, ticket in self._waiting.items() if ticket.target is None}


def _joining(ticket: Ticket, now: float) -> Joining:
    claim = ticket.claim
    joining = Joining(ticket.number, claim.fleet_id, claim.caller.key_id, now - claim.arrived_at, ticket.load)
    if claim.tried:
        joining.tried = " ".join(claim.tried)
    elif claim.prefixes:
        joining.prefixes = claim.prefixes
    if not claim.admitted:
        joining.new, joining.limits, joining.set_aside = True, claim.caller.limits, claim.set_aside
    return joining
