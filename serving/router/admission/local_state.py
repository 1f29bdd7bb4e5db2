"""What one router holds and waits for, and how much of that Redis has been told. No I/O."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable

from serving.protocol.routing_table import Target
from serving.router.admission.redis_client import Call, Joining, Reply
from serving.router.admission.tickets import LIMIT_WORDS, QUEUE_REFUSALS, Claim, Ticket, refusal


class LocalState:
    """Counts are worked out only for a new call, when none is under way, so no answer can cross them."""

    def __init__(self) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.waiting: dict[int, Ticket] = {}
        self._numbers = itertools.count()
        self._claims: set[Claim] = set()
        # What the next call will tell.
        self._joining: list[Ticket] = []
        self._given_up: list[Ticket] = []
        self._closed: list[Claim] = []
        self._changes: defaultdict[str, int] = defaultdict(int)

    @property
    def has_news(self) -> bool:
        return bool(self._given_up or self._closed or self._changes)

    def join(self, claim: Claim) -> Ticket:
        ticket = claim.ticket = Ticket(next(self._numbers), claim)
        self._claims.add(claim)
        self.tickets[ticket.number] = self.waiting[ticket.number] = ticket
        self._joining.append(ticket)
        return ticket

    def release(self, claim: Claim) -> None:
        if ticket := claim.ticket:
            claim.ticket, ticket.given_up = None, True
            self.waiting.pop(ticket.number, None)
            self._given_up.append(ticket)

    def close(self, claim: Claim) -> None:
        self.release(claim)
        self._claims.discard(claim)
        self._closed.append(claim)

    def reweigh(self, ticket: Ticket, load: int) -> None:
        if ticket.target and not ticket.given_up:
            self._changes[f"load {ticket.target.replica_id}"] += load - ticket.load
            ticket.load = load

    def tell(self, call: Call) -> None:
        """Puts all that has happened since the last call into this one."""
        for ticket in self._given_up:
            call.fleets.add(ticket.claim.fleet_id)
            if ticket.queued:
                # Its grant may be on the way, so it is known until the reply.
                ticket.queued = False
                call.leave.append(ticket.number)
            elif self.tickets.pop(ticket.number, None):
                self._count_hold(ticket, -1)
        for claim in self._closed:
            self._count_charge(claim, -1)
            if claim.tokens and claim.caller.limits and claim.caller.limits.tokens:
                call.spent[claim.caller.key_id] = call.spent.get(claim.caller.key_id, 0) + claim.tokens
        now = time.monotonic()
        for ticket in self._joining:
            if not ticket.given_up:
                ticket.queued = True
                call.join.append(_joining(ticket, now))
                call.fleets.add(ticket.claim.fleet_id)
        call.changes, self._changes = self._changes, defaultdict(int)
        self._joining, self._given_up, self._closed = [], [], []

    def hear(self, call: Call, reply: Reply, target_of: Callable[[str], Target]) -> None:
        for joined in call.join:
            claim = self.tickets[joined.number].claim
            claim.admitted = True
            claim.charged |= joined.limits is not None
        for number, verdict, figure in reply.answers:
            ticket = self.tickets[number]
            ticket.queued = False
            self.waiting.pop(number, None)
            if verdict in LIMIT_WORDS or verdict in QUEUE_REFUSALS:
                if verdict != "displaced":
                    ticket.claim.admitted = ticket.claim.charged = False
                ticket.refuse(refusal(ticket.claim, verdict, figure))
            else:
                ticket.grant(target_of(verdict), figure)
                if ticket.given_up:
                    self._given_up.append(ticket)
        for number in call.leave:
            if self.tickets[number].target is None:
                del self.tickets[number]

    def forget_what_was_told(self) -> None:
        """For when Redis knows nothing of this router."""
        self.tickets = {number: ticket for number, ticket in self.tickets.items() if not ticket.given_up}
        self._joining, self._given_up, self._closed = [], [], []
        self._changes.clear()

    def start_over(self) -> None:
        """Makes the next call say all that this router holds and waits for."""
        self.forget_what_was_told()
        for ticket in self.tickets.values():
            ticket.queued = False
            self._count_hold(ticket, 1)
        for claim in self._claims:
            claim.charged = claim.admitted and claim.caller.limits is not None
            self._count_charge(claim, 1)
        self._joining = list(self.waiting.values())

    def note_grants_made_alone(self) -> None:
        for ticket in self.waiting.values():
            ticket.claim.admitted |= ticket.target is not None
        self.waiting = {number: ticket for number, ticket in self.waiting.items() if ticket.target is None}

    def _count_hold(self, ticket: Ticket, sign: int) -> None:
        if ticket.target:
            self._changes[f"held {ticket.target.replica_id}"] += sign
            self._changes[f"load {ticket.target.replica_id}"] += sign * ticket.load
            self._changes[f"running {ticket.claim.fleet_id} {ticket.claim.caller.key_id}"] += sign

    def _count_charge(self, claim: Claim, sign: int) -> None:
        if claim.charged:
            self._changes[f"open {claim.caller.key_id}"] += sign
            self._changes[f"set-aside {claim.caller.key_id}"] += sign * claim.set_aside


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
