"""Admission while Redis is down: each router hands out its own share of the slots."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable
from typing import NamedTuple

from serving.protocol.routing_table import RoutingTable, Target
from serving.router.admission.tickets import Priority, Ticket, refusal

# As in queue.lua.
HANDICAPS = {Priority.NORMAL: 0, Priority.AT_RISK: 2.5, Priority.TOO_LATE: 1e6}


class Lane(NamedTuple):
    key_id: str
    priority: Priority
    tried: tuple[str, ...]


def admit_locally(tickets: Iterable[Ticket], table: RoutingTable, out: Collection[str], routers: int) -> None:
    """Grants or refuses one fleet's tickets, by least connections and with the script's fairness."""
    in_flight: Counter[str] = Counter()
    running: Counter[str] = Counter()
    lanes: defaultdict[Lane, deque[Ticket]] = defaultdict(deque)
    for ticket in tickets:
        claim = ticket.claim
        if ticket.target:
            in_flight[ticket.target.replica_id] += 1
            running[claim.caller.key_id] += 1
        elif not ticket.result.done():
            lanes[Lane(claim.caller.key_id, ticket.priority, tuple(claim.tried))].append(ticket)
    targets = [target for target in table.targets if target.replica_id not in out]

    def best_target(tried: Collection[str]) -> Target | None:
        allowed = [target for target in targets if target.replica_id not in tried] or targets
        free = [
            target for target in allowed if in_flight[target.replica_id] < math.ceil(target.slots / routers)
        ]
        return min(free, key=lambda target: in_flight[target.replica_id], default=None)

    def turn_of(lane: Lane) -> float:
        return running[lane.key_id] + HANDICAPS[lane.priority]

    while targets_by_lane := {each: to for each in lanes if lanes[each] and (to := best_target(each.tried))}:
        lane = min(targets_by_lane, key=turn_of)
        target = targets_by_lane[lane]
        in_flight[target.replica_id] += 1
        running[lane.key_id] += 1
        ticket = lanes[lane].pop() if lane.priority else lanes[lane].popleft()
        ticket.grant(target, in_flight[target.replica_id], ticket.claim.kv_tokens)

    excess = sum(map(len, lanes.values())) - math.ceil(table.config.queue_limit / routers)
    for _ in range(excess):
        last = max(lanes.values(), key=len).pop()
        if not last.claim.admitted:
            last.refuse(refusal(last.claim, "full"))
