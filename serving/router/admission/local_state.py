"""One router's slots and waiting tickets, and the changes that it has yet to send to Redis. No I/O."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable

from serving.protocol.routing_table import Target
from serving.router.admission.redis_client import Call, QueueEntry, Reply
from serving.router.admission.tickets import LIMIT_UNITS, QUEUE_REFUSALS, Claim, Priority, Ticket, refusal


class LocalState:
    """Changes of counts are computed only between calls, so that they never race with a reply."""

    def __init__(self) -> None:
        self.tickets: dict[int, Ticket] = {}
        self.waiting: dict[int, Ticket] = {}
        self._numbers = itertools.count()
        self.claims: set[Claim] = set()
        # The changes for the next call.
        self._to_enqueue: list[Ticket] = []
        self._released: list[Ticket] = []
        self._closed: list[Claim] = []
        self._moved: set[Ticket] = set()
        self._changes: defaultdict[str, int] = defaultdict(int)

    @property
    def has_changes(self) -> bool:
        return bool(self._released or self._closed or self._changes)

    def enqueue(self, claim: Claim) -> Ticket:
        ticket = claim.ticket = Ticket(next(self._numbers), claim)
        self.claims.add(claim)
        self.tickets[ticket.number] = self.waiting[ticket.number] = ticket
        self._to_enqueue.append(ticket)
        return ticket

    def release(self, claim: Claim) -> None:
        if ticket := claim.ticket:
            claim.ticket, ticket.released = None, True
            self.waiting.pop(ticket.number, None)
            self._released.append(ticket)

    def close(self, claim: Claim) -> None:
        self.release(claim)
        self.claims.discard(claim)
        self._closed.append(claim)

    def set_priority(self, ticket: Ticket, priority: Priority) -> None:
        if priority != ticket.priority:
            ticket.priority = priority
            self._moved.add(ticket)

    def update_load(self, ticket: Ticket, load: int) -> None:
        if ticket.target and not ticket.released:
            self._changes[f"load {ticket.target.replica_id}"] += load - ticket.load
            ticket.load = load

    def fill_call(self, call: Call) -> None:
        """Moves all the changes since the last call into this one."""
        for ticket in self._released:
            call.fleets.add(ticket.claim.fleet_id)
            if ticket.queued:
                # It may have just been granted a slot, so it stays in `tickets` until the reply.
                ticket.queued = False
                call.leave.append(ticket.number)
            elif self.tickets.pop(ticket.number, None):
                self._count_slot(ticket, -1)
        for claim in self._closed:
            self._count_charge(claim, -1)
            if claim.tokens and claim.caller.limits and claim.caller.limits.tokens:
                call.spent[claim.caller.key_id] = call.spent.get(claim.caller.key_id, 0) + claim.tokens
        now = time.monotonic()
        while self._moved:
            if (ticket := self._moved.pop()).queued:
                call.moves.append((ticket.number, _lane_suffix(ticket), now - ticket.claim.arrived_at))
        for ticket in self._to_enqueue:
            if not ticket.released:
                ticket.queued = True
                call.join.append(_queue_entry(ticket, now))
                call.fleets.add(ticket.claim.fleet_id)
        call.changes, self._changes = self._changes, defaultdict(int)
        self._to_enqueue, self._released, self._closed = [], [], []

    def apply_reply(self, call: Call, reply: Reply, target_of: Callable[[str], Target]) -> None:
        for joined in call.join:
            claim = self.tickets[joined.number].claim
            claim.admitted = True
            claim.charged |= joined.limits is not None
        for each in reply.answers:
            ticket, answer, amount = self.tickets[each.number], each.outcome, each.amount
            ticket.queued = False
            self.waiting.pop(each.number, None)
            if answer in LIMIT_UNITS or answer in QUEUE_REFUSALS:
                if answer != "displaced":
                    ticket.claim.admitted = ticket.claim.charged = False
                ticket.refuse(refusal(ticket.claim, answer, amount))
            else:
                ticket.grant(target_of(answer), amount, each.kv_tokens, each.cached_tokens)
                if ticket.released:
                    self._released.append(ticket)
        for number in call.leave:
            if self.tickets[number].target is None:
                del self.tickets[number]

    def forget_unsent(self) -> None:
        """Drops the pending changes, which mean nothing to a Redis that does not know this router."""
        self.tickets = {number: ticket for number, ticket in self.tickets.items() if not ticket.released}
        self._to_enqueue, self._released, self._closed = [], [], []
        self._changes.clear()
        self._moved.clear()

    def resend_all(self) -> None:
        """Makes the next call register all of this router's slots and waiting tickets."""
        self.forget_unsent()
        for ticket in self.tickets.values():
            ticket.queued = False
            self._count_slot(ticket, 1)
        for claim in self.claims:
            claim.charged = claim.admitted and claim.caller.limits is not None
            self._count_charge(claim, 1)
        self._to_enqueue = list(self.waiting.values())

    def note_local_grants(self) -> None:
        for ticket in self.waiting.values():
            ticket.claim.admitted |= ticket.target is not None
        self.waiting = {number: ticket for number, ticket in self.waiting.items() if ticket.target is None}

    def _count_slot(self, ticket: Ticket, sign: int) -> None:
        if ticket.target:
            self._changes[f"held {ticket.target.replica_id}"] += sign
            self._changes[f"load {ticket.target.replica_id}"] += sign * ticket.load
            if ticket.kv_tokens:
                self._changes[f"tokens {ticket.target.replica_id}"] += sign * ticket.kv_tokens
            self._changes[f"running {ticket.claim.fleet_id} {ticket.claim.caller.key_id}"] += sign

    def _count_charge(self, claim: Claim, sign: int) -> None:
        if claim.charged:
            self._changes[f"open {claim.caller.key_id}"] += sign
            self._changes[f"set-aside {claim.caller.key_id}"] += sign * claim.reserved_tokens


def _lane_suffix(ticket: Ticket) -> str:
    return f"~{ticket.priority:d}" if ticket.priority else " ".join(ticket.claim.tried)


def _queue_entry(ticket: Ticket, now: float) -> QueueEntry:
    claim = ticket.claim
    entry = QueueEntry(
        ticket.number, claim.fleet_id, claim.caller.key_id, now - claim.arrived_at, ticket.load
    )
    entry.kv_tokens, entry.max_kv_tokens = claim.kv_tokens or None, claim.max_kv_tokens or None
    if claim.tried or ticket.priority:
        entry.tried = _lane_suffix(ticket)
    if claim.prefixes:
        entry.prefixes, entry.read_s = claim.prefixes, claim.read_s
    if not claim.admitted:
        entry.new, entry.limits, entry.set_aside = True, claim.caller.limits, claim.reserved_tokens
    return entry
