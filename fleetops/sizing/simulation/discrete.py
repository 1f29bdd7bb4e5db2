"""A discrete-event model of a fleet's replicas and their shared queue.

All requests on a replica progress at the same speed. So each replica has one virtual clock of work done, and
a heap of the clock values at which its requests end. A request costs two events, however concurrency changes.
"""

import math
from collections import deque
from heapq import heapify, heappop, heappush, heapreplace

from fleetops.sizing.simulation.fleet_model import FleetModel, InitialState
from fleetops.sizing.simulation.workload import Workload

NEVER = math.inf
# The first nine Columns of a SimulationResult, for one step.
Counts = tuple[float, float, float, float, float, float, float, float, float]


class DiscreteModel:
    def __init__(self, fleet: FleetModel, workload: Workload, start: InitialState, until_s: float) -> None:
        self._fleet = fleet
        self.now, self.in_flight, self.draining, self.longest_wait_s = start.at_s, 0, 0, 0.0
        # By replica: a heap of (virtual end time, real start time), and the real time of the next end.
        self._batches: list[list[tuple[float, float]]] = []
        self._next_end: list[float] = []
        self._in_rotation: list[bool] = []
        self._end_heap = [(NEVER, -1)]
        # The replicas in rotation, indexed by requests in flight. None has fewer than `_lowest`.
        self._by_load: list[set[int]] = [set() for _ in range(fleet.slots + 1)]
        self._lowest = 0
        self._queue: deque[tuple[float, float]] = deque()
        self._pending_waits: list[float] = []
        self._stream = workload.stream(start.at_s, until_s)
        self._load_initial_state(workload, start)
        self._next = next(self._stream)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def waited_s(self) -> float:
        return self.now - self._queue[0][0] if self._queue else 0

    def needs_fine_steps(self) -> bool:
        return bool(self._queue or self.draining)

    def add_replica(self) -> None:
        taken = [self._queue.popleft() for _ in range(min(self._fleet.slots, len(self._queue)))]
        self._pending_waits += [self.now - arrived for arrived, _ in taken]
        self._add([(work, self.now) for _, work in taken])

    def drain_idlest(self) -> None:
        idlest = next(each for each in self._by_load if each).pop()
        self._in_rotation[idlest] = False
        self.draining += bool(self._batches[idlest])

    def advance(self, until: float, *, stop_on_queueing: bool) -> Counts:
        """Simulates to `until`, or with `stop_on_queueing` to the end of a second in which one queued."""
        # One long function of locals: calls and attribute lookups would double the time of every simulation.
        batches, next_end, end_heap = self._batches, self._next_end, self._end_heap
        in_rotation, by_load = self._in_rotation, self._by_load
        queue, stream, lowest, in_flight = self._queue, self._stream, self._lowest, self.in_flight
        slots, slowdowns, target_s = self._fleet.slots, self._fleet.slowdowns, self._fleet.queue_target_s
        queue_limit, max_wait_s = self._fleet.limits
        waits, self._pending_waits = self._pending_waits, []
        arrived = immediate = answered = refused = 0
        service_s = squares = 0.0
        # Busy time is the sum of end times less the sum of admission times.
        busy_s = -in_flight * self.now
        at, work = self._next
        while True:
            horizon = at if at < until else until
            while end_heap[0][0] <= horizon:
                now, replica = end_heap[0]
                if now != next_end[replica]:
                    heappop(end_heap)
                    continue
                batch = batches[replica]
                clock, began = batch[0]
                took = now - began
                answered += 1
                service_s += took
                squares += took * took
                while queue and now - queue[0][0] > max_wait_s:
                    queue.popleft()
                    refused += 1
                if queue and in_rotation[replica]:
                    since, waiting_work = queue.popleft()
                    waits.append(now - since)
                    heapreplace(batch, (clock + waiting_work, now))
                    load = slots
                else:
                    heappop(batch)
                    busy_s += now
                    in_flight -= 1
                    load = len(batch)
                    if in_rotation[replica]:
                        by_load[load + 1].remove(replica)
                        by_load[load].add(replica)
                        if load < lowest:
                            lowest = load
                    elif not load:
                        self.draining -= 1
                if load:
                    next_end[replica] = then = now + (batch[0][0] - clock) * slowdowns[load]
                    heapreplace(end_heap, (then, replica))
                else:
                    next_end[replica] = NEVER
                    heappop(end_heap)
            if at >= until:
                break
            arrived += 1
            while lowest < slots and not by_load[lowest]:
                lowest += 1
            if lowest < slots:
                replica = by_load[lowest].pop()
                by_load[lowest + 1].add(replica)
                batch = batches[replica]
                clock = batch[0][0] - (next_end[replica] - at) / slowdowns[lowest] if lowest else 0.0
                heappush(batch, (clock + work, at))
                then = at + (batch[0][0] - clock) * slowdowns[lowest + 1]
                if not -1e-7 < then - next_end[replica] < 1e-7:
                    next_end[replica] = then
                    heappush(end_heap, (then, replica))
                immediate += 1
                in_flight += 1
                busy_s -= at
            elif len(queue) >= queue_limit:
                refused += 1
            else:
                queue.append((at, work))
                if stop_on_queueing and until > at + 1:
                    until = math.floor(at) + 1
            at, work = next(stream)
        while queue and until - queue[0][0] > max_wait_s:
            queue.popleft()
            refused += 1
        self._next, self._lowest, self.in_flight, self.now = (at, work), lowest, in_flight, until
        late, busy_s = refused, busy_s + in_flight * until if in_flight or answered else 0
        if waits and (longest := max(waits)) > 0:
            self.longest_wait_s = max(self.longest_wait_s, longest)
            late += sum(wait > target_s for wait in waits) if longest > target_s else 0
        return (
            arrived,
            immediate + len(waits),
            late,
            answered,
            service_s,
            squares,
            busy_s,
            sum(waits),
            refused,
        )

    def overdue(self) -> int:
        """Counts the queued requests that have already waited longer than the target."""
        return sum(self.now - arrived > self._fleet.queue_target_s for arrived, _ in self._queue)

    def _add(self, batch: list[tuple[float, float]]) -> None:
        heapify(batch)
        replica, load = len(self._batches), len(batch)
        self._batches.append(batch)
        self._in_rotation.append(True)
        self._next_end.append(self.now + batch[0][0] * self._fleet.slowdowns[load] if batch else NEVER)
        if batch:
            heappush(self._end_heap, (self._next_end[replica], replica))
        self._by_load[load].add(replica)
        self._lowest = min(self._lowest, load)
        self.in_flight += load

    def _load_initial_state(self, workload: Workload, start: InitialState) -> None:
        wanted = round(start.in_flight + start.queued)
        running = min(wanted, start.ready * self._fleet.slots)
        works_s, shares_left = workload.in_progress(self.now, running)
        slowdown = self._fleet.slowdowns[math.ceil(running / max(1, start.ready))]
        left, began = works_s * shares_left, self.now - works_s * (1 - shares_left) * slowdown
        requests = list(zip(left.tolist(), began.tolist(), strict=True))
        for index in range(start.ready):
            self._add(requests[index :: start.ready])
        waiting = workload.sample_works(self.now, wanted - running).tolist()
        self._queue += [
            (self.now - start.waited_s * (1 - index / len(waiting)), work)
            for index, work in enumerate(waiting)
        ]
