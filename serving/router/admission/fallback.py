"""Admission while Redis is down: each router hands out its own share of the slots."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable

from serving.protocol.routing_table import RoutingTable, Target
from serving.router.admission.tickets import Ticket, refusal


def admit_locally(tickets: Iterable[Ticket], table: RoutingTable, out: Collection[str], routers: int) -> None:
    """Grants or refuses one fleet's tickets, by least connections and with the script's fairness."""
    in_flight: Counter[str] = Counter()
    running: Counter[str] = Counter()
    lanes: defaultdict[tuple[str, ...], deque[Ticket]] = defaultdict(deque)
    for ticket in tickets:
        claim = ticket.claim
        if ticket.target:
            in_flight[ticket.target.replica_id] += 1
            running[claim.caller.key_id] += 1
        elif not ticket.result.done():
            lanes[claim.caller.key_id, *claim.tried].append(ticket)
    targets = [target for target in table.targets if target.replica_id not in out]

    def best_target(tried: Collection[str]) -> Target | None:
        allowed = [target for target in targets if target.replica_id not in tried] or targets
        free = [
            target for target in allowed if in_flight[target.replica_id] < math.ceil(target.slots / routers)
        ]
        return min(free, key=lambda target: in_flight[target.replica_id], default=None)

    while grantable := [(lane, found) for lane in lanes if lanes[lane] and (found := best_target(lane[1:]))]:
        lane, target = min(grantable, key=lambda each: running[each[0][0]])
        in_flight[target.replica_id] += 1
        running[lane[0]] += 1
        lanes[lane].popleft().grant(target, in_flight[target.replica_id])

    excess = sum(map(len, lanes.values())) - math.ceil(table.config.queue_limit / routers)
    for _ in range(excess):
        last = max(lanes.values(), key=len).pop()
        if not last.claim.admitted:
            last.refuse(refusal(last.claim, "full"))
