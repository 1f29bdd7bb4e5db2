"""The control loop in simulated time: readings to the rule, launches, and drains."""

import copy
import math
import random
from bisect import insort
from collections.abc import Callable
from operator import add
from typing import Protocol

from fleetops.sizing.simulation.discrete import Counts
from fleetops.sizing.simulation.fleet_model import FleetModel, InitialState, Size
from fleetops.sizing.simulation.result import Column, SimulationResult
from serving.policy.scaling import ScalerState, ScalingMetrics, scale

# From the count and the readings to the new count.
Rule = Callable[[int, ScalingMetrics], int]
UNHEARD = (0.0,) * 8


class QueueModel(Protocol):
    @property
    def now(self) -> float: ...
    @property
    def in_flight(self) -> float: ...
    @property
    def queued(self) -> float: ...
    @property
    def waited_s(self) -> float: ...
    @property
    def draining(self) -> float: ...
    @property
    def longest_wait_s(self) -> float: ...
    def is_restless(self) -> bool: ...
    def overdue(self) -> float: ...
    def join(self) -> None: ...
    def drain_idlest(self) -> None: ...
    def advance(self, until: float, *, watchful: bool) -> Counts: ...


class SimulatedController:
    """It steps every `stride_s`, and every second while requests wait. The real one steps every second."""

    def __init__(
        self,
        engine: QueueModel,
        system: FleetModel,
        size: Size,
        start: InitialState,
        *,
        stride_s: int = 1,
        rule: Rule | None = None,
    ) -> None:
        self.engine, self._system, self._size, self._stride_s = engine, system, size, stride_s
        self._ready, self._starting = start.ready, list(start.starting)
        self._fewest = self._ready + len(self._starting)
        self._memory: ScalerState = copy.copy(start.memory)
        self._promise, self._rule = system.promise(size), rule
        self._unheard: tuple[float, ...] = UNHEARD
        self._chance = random.Random(round(start.at_s))

    def state(self) -> InitialState:
        engine = self.engine
        waiting = (engine.in_flight, engine.queued, engine.waited_s)
        return InitialState(engine.now, self._ready, tuple(self._starting), *waiting, copy.copy(self._memory))

    def run(self, until_s: float, course: SimulationResult) -> None:
        """Adds to the course."""
        while (now := self.engine.now) < until_s:
            place = int(now // course.bin_s)
            course.sums[place] += self._run_within_bin(min(until_s, (place + 1) * course.bin_s))
        course.fewest = min(course.fewest, self._fewest)
        course.longest_wait_s = max(course.longest_wait_s, self.engine.longest_wait_s, self.engine.waited_s)

    def finish(self, course: SimulationResult) -> None:
        course.sums[int((self.engine.now - 1) // course.bin_s), Column.LATE] += self.engine.overdue()

    def _run_within_bin(self, until_s: float) -> list[float]:
        engine, starting, steps = self.engine, self._starting, []
        scales, ceiling = not self._size.fixed, self._size.ceiling
        while (now := engine.now) < until_s:
            while starting and starting[0] <= now:
                del starting[0]
                self._ready += 1
                engine.join()
            count = self._ready + len(starting)
            watchful = scales and count < ceiling and self._stride_s > 1
            stride_s = 1 if watchful and engine.is_restless() else self._stride_s
            then = min(until_s, now + stride_s, starting[0] if starting else until_s)
            held = count + engine.draining
            counts = engine.advance(then, watchful=watchful)
            seconds = engine.now - now
            ready_s, launches = self._ready * seconds, 0
            if scales and (wanted := self._ask(count, seconds, counts)) != count:
                launches = self._resize(count, wanted)
            steps.append((*counts, seconds, ready_s, held * seconds, launches))
        return list(map(sum, zip(*steps, strict=True)))

    def _ask(self, count: int, seconds: float, counts: Counts) -> int:
        engine, traffic = self.engine, (seconds, *counts[:7])
        if seconds == 1:
            # The routers' counts reach the rule a second late.
            traffic, self._unheard = self._unheard, traffic  # type: ignore[assignment]
        elif self._unheard[0]:
            traffic, self._unheard = tuple(map(add, traffic, self._unheard)), UNHEARD
        present = round(engine.in_flight), math.ceil(engine.queued), engine.waited_s
        readings = ScalingMetrics(self._ready, len(self._starting), *present, *traffic)
        if self._rule:
            return self._rule(count, readings)
        return scale(self._promise, count, readings, self._memory).count

    def _resize(self, count: int, wanted: int) -> int:
        """Those that are starting go first, and then the idlest. Gives the launches."""
        self._fewest = min(self._fewest, wanted)
        for _ in range(wanted - count):
            cold_start_s = self._chance.choice(self._system.cold_starts_s)
            # The loop finds it ready at its next step.
            insort(self._starting, self.engine.now + max(1, math.ceil(cold_start_s)))
        for _ in range(count - wanted):
            if self._starting:
                self._starting.pop()
            else:
                self._ready -= 1
                self.engine.drain_idlest()
        return max(0, wanted - count)
