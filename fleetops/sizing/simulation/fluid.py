"""The same replicas and queue with traffic as a fluid, at a cost that does not grow with the requests."""

import math
import random
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from fleetops.sizing.simulation.discrete import Counts
from fleetops.sizing.simulation.fleet_model import FleetModel, InitialState
from fleetops.sizing.simulation.queueing import chance_of_waiting, elasticity
from fleetops.sizing.simulation.workload import Workload

# A rise of this many standard deviations of a few seconds' arrivals is followed second by second, so long.
SUDDEN, WATCHED_S = 2, 10
LITTLE = 1e-3


@dataclass(frozen=True)
class FluidWorkload:
    """A workload by the second, in forms that are quick to index. Runs share it."""

    arrived: memoryview
    due: memoryview
    usual_s: memoryview
    # The last never comes.
    rises: list[float]
    spread: float

    @classmethod
    def of(cls, workload: Workload) -> "FluidWorkload":
        rates = np.diff(workload.due)
        rises = np.flatnonzero(np.diff(rates) > SUDDEN * np.sqrt(rates[:-1] / 6 + LITTLE)) + 1
        usual_s = workload.usual_s(np.arange(workload.seconds + 1.0))
        series = (workload.arrived.data, workload.due.data, usual_s.data)
        return cls(*series, [*rises.tolist(), math.inf], workload.spread)


class FluidModel:
    def __init__(self, system: FleetModel, stream: FluidWorkload, start: InitialState) -> None:
        self._system, self._stream, self._elastic = system, stream, elasticity(system)
        self._chance = random.Random(round(start.at_s))
        self._ready, self._waiting, self._rose_at = start.ready, 0.0, -math.inf
        self.now, self.in_flight, self.queued, self.waited_s = start.at_s, 0.0, 0.0, 0.0
        self.draining = self.longest_wait_s = 0.0

    def is_restless(self) -> bool:
        return self.waited_s > self._system.queue_target_s / 2 or self.now < self._rose_at + WATCHED_S

    def join(self) -> None:
        self._ready += 1

    def drain_idlest(self) -> None:
        self.in_flight *= 1 - 1 / self._ready
        self._ready -= 1
        self.draining += 1

    def overdue(self) -> float:
        return self.queued * max(0, 1 - self._system.queue_target_s / self.waited_s) if self.waited_s else 0

    def advance(self, until: float, *, watchful: bool) -> Counts:
        system, stream, since = self._system, self._stream, int(self.now)
        if watchful and (rise_s := stream.rises[bisect_right(stream.rises, since)]) <= until:
            until = self._rose_at = rise_s
        seconds, work_s = until - since, stream.usual_s[since]
        arrived = stream.arrived[int(until)] - stream.arrived[since]
        slots, full_s = self._ready * system.slots, work_s * system.stretches[-1]
        running, queued = self.in_flight, self.queued
        company = min(system.slots, max(1, running / (self._ready or 1)))
        below = min(int(company), system.slots - 1)
        low, high = system.stretches[below : below + 2]
        service_s = work_s * (low + (company - below) * (high - low))
        answered, present = self._serve(seconds, arrived, slots, service_s, full_s)
        self.in_flight = min(present, slots) if present > LITTLE else 0
        throughput = slots / full_s
        queue_limit, max_wait_s = system.limits
        waiting = max(0, present - slots)
        most = min(queue_limit, max_wait_s * max(throughput, arrived / seconds, LITTLE))
        self.queued = min(waiting, most)
        refused = waiting - self.queued
        admitted = max(0, queued + arrived - waiting)
        before_s = self.waited_s
        self.waited_s = min(before_s + seconds, self.queued / throughput if slots else max_wait_s)
        self.waited_s *= self.queued > 0
        self.longest_wait_s = max(self.longest_wait_s, self.waited_s)
        late, mean_wait_s = self._lateness(seconds, before_s, slots, full_s, since)
        self.now = until
        # The idlest drains for about as long as the longest of its requests takes.
        self.draining *= math.exp(-seconds / (2 * service_s))
        if answered > 1:
            service_s *= max(0.1, self._chance.gauss(1, math.sqrt(max(0, stream.spread - 1) / answered)))
        spent_s = answered * service_s
        busy_s = seconds * (running + self.in_flight) / 2 if seconds < service_s else spent_s
        late = refused + admitted * late
        squares = spent_s * service_s * stream.spread
        return arrived, admitted, late, answered, spent_s, squares, busy_s, admitted * mean_wait_s, refused

    def _serve(
        self, seconds: float, arrived: float, slots: int, service_s: float, full_s: float
    ) -> tuple[float, float]:
        """How many were answered, and how many are then running or queued."""
        present, rate = self.in_flight + self.queued, arrived / seconds
        spare = slots / full_s - rate
        full_for_s = 0.0
        if present >= slots:
            full_for_s = min(seconds, (present - slots) / spare) if spare > 0 else seconds
        level, after = rate * service_s, present - spare * full_for_s
        if full_for_s < seconds:
            after = level + (after - level) * math.exp((full_for_s - seconds) / service_s)
        answered = min(present + arrived - after, seconds * slots / min(service_s, full_s))
        return max(0, answered), present + arrived - max(0, answered)

    def _lateness(
        self, seconds: float, before_s: float, slots: int, full_s: float, since: int
    ) -> tuple[float, float]:
        """The share of those admitted who were late, and their mean wait: by the backlog, or by chance."""
        stream, target_s = self._stream, self._system.queue_target_s
        low, high = sorted((before_s, self.waited_s))
        behind = 1 if low > target_s else 0 if high <= target_s else (high - target_s) / (high - low)
        demand = (stream.due[since + 1] - stream.due[since]) * full_s
        # Chance queues take time to build up, and in a long overload the backlog is all there is.
        room = max(slots - demand, math.sqrt(slots) / 4, LITTLE)
        settling_s = full_s * max(1, slots / room**2)
        chance = chance_of_waiting(slots, min(demand, slots - room), self._elastic)
        self._waiting += (chance - self._waiting) * min(1, seconds / settling_s)
        usual_wait_s = full_s * max(0.5, stream.spread / 2) / room if slots else 0
        by_chance = self._waiting * math.exp(-target_s / usual_wait_s) if slots else 0
        return max(behind, by_chance), max((low + high) / 2, self._waiting * usual_wait_s)
