"""Runs a workload at a size: every request of it, or a flow corrected by seeded windows of requests."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from fleetops.sizing.simulation import queueing
from fleetops.sizing.simulation.controller import Rule, SimulatedController
from fleetops.sizing.simulation.discrete import DiscreteModel
from fleetops.sizing.simulation.fleet_model import FleetModel, InitialState, Size
from fleetops.sizing.simulation.fluid import FluidModel, FluidWorkload
from fleetops.sizing.simulation.result import Column, SimulationResult
from fleetops.sizing.simulation.windows import WINDOW_BINS, choose_windows, correct, window_s
from fleetops.sizing.simulation.workload import Workload
from fleetops.sizing.traffic.trace import Floats
from serving.policy.scaling import LATE_SHARE, STEADY_S, ScalerState

EVERY_REQUEST_UP_TO = 1_250_000
# The rule is asked about so many times in a run, besides every second in which requests wait.
STEPS, LONGEST_STRIDE_S = 90_000, 10
BINS = 1440


class Simulator:
    def __init__(self, system: FleetModel, workload: Workload, *, every_request: bool | None = None) -> None:
        self.system, self.workload = system, workload
        self.every_request = workload.total <= EVERY_REQUEST_UP_TO if every_request is None else every_request
        known_s = sum(until - since for since, until in workload.stretches)
        self.stride_s = min(LONGEST_STRIDE_S, math.ceil(known_s / STEPS))
        bin_s = workload.seconds / BINS if self.every_request else window_s(system, workload) / WINDOW_BINS
        self.bin_s = self.stride_s * math.ceil(bin_s / self.stride_s)
        # Called with the share of a run that is done. It may raise, to end the run.
        self.on_progress: Callable[[float], None] = lambda _: None

    def run(self, size: Size, *, ready: int | None = None, rule: Rule | None = None) -> SimulationResult:
        """It begins with the replicas that the first traffic needs, unless told how many are ready."""
        course, states = SimulationResult.empty(self.bin_s, self.workload.seconds), []
        # A window can begin only where the state was kept.
        piece_s = self.bin_s * (32 if self.every_request else 1)
        for place, (since_s, until_s) in enumerate(self.workload.stretches):
            start = self.steady_start(size, since_s, ready if place == 0 else None)
            control = self._control(size, start, until_s, rule)
            while (now := control.engine.now) < until_s:
                if not self.every_request:
                    states.append(control.state())
                control.run(min(until_s, (now // piece_s + 1) * piece_s), course)
                self.on_progress(now / self.workload.seconds * (1 if self.every_request else 0.5))
            control.finish(course)
        if not self.every_request:
            self._correct_by_windows(size, course, states)
        return course

    def run_from(
        self, size: Size, start: InitialState, until_s: float, course: SimulationResult
    ) -> SimulatedController:
        """Every request, whatever the workload's size."""
        pool = DiscreteModel(self.system, self.workload, start, until_s)
        control = SimulatedController(pool, self.system, size, start, stride_s=self.stride_s)
        control.run(until_s, course)
        return control

    def steady_start(self, size: Size, at_s: float, ready: int | None = None) -> InitialState:
        """With no request in hand, and the rule used to the traffic of that moment."""
        rates, works_s = self.traffic_in(np.array([at_s, min(self.workload.seconds, at_s + STEADY_S)]))
        if ready is None:
            ready = int(self.needed(rates, works_s)[0])
        rate, service_s = float(rates[0]), float(works_s[0]) * self.system.stretches[-1]
        memory = ScalerState(service_s, service_s**2 * self.workload.spread, answers=float(rate > 0))
        memory.arrivals = memory.quick_arrivals = memory.admissions = rate
        memory.averaged_s = STEADY_S
        return InitialState(at_s, min(max(ready, size.floor), size.ceiling), memory=memory)

    def traffic_in(self, edges_s: Floats) -> tuple[Floats, Floats]:
        """Between each two times: the requests a second, and their mean work."""
        seconds = edges_s.astype(np.intp)
        requests, work_s = np.diff(self.workload.due[seconds]), np.diff(self.workload.work_due_s[seconds])
        some = requests > 1e-6
        usual_s = np.divide(work_s, requests, where=some, out=self.workload.usual_s(edges_s[:-1]))
        return requests * some / np.maximum(1, np.diff(seconds)), usual_s

    def needed(self, rates: Floats, works_s: Floats) -> Floats:
        return queueing.replicas_for(self.system, rates, works_s, self.workload.spread, LATE_SHARE)

    @cached_property
    def _stream(self) -> FluidWorkload:
        return FluidWorkload.of(self.workload)

    def _control(
        self, size: Size, start: InitialState, until_s: float, rule: Rule | None
    ) -> SimulatedController:
        if not self.every_request:
            flow = FluidModel(self.system, self._stream, start)
            stride_s = max(self.stride_s, min(self.bin_s, 15)) if size.fixed else self.stride_s
            return SimulatedController(flow, self.system, size, start, stride_s=stride_s)
        pool = DiscreteModel(self.system, self.workload, start, until_s)
        stride_s = self.bin_s if size.fixed else self.stride_s
        return SimulatedController(pool, self.system, size, start, stride_s=stride_s, rule=rule)

    def _correct_by_windows(self, size: Size, course: SimulationResult, states: list[InitialState]) -> None:
        chosen = choose_windows(course, self.workload.seed)
        times_s, found = np.array([each.at_s for each in states]), []
        scratch = SimulationResult.empty(self.bin_s, self.workload.seconds)
        for done, first in enumerate(chosen.firsts.tolist()):
            since_s, until_s = first * self.bin_s, (first + WINDOW_BINS) * self.bin_s
            for begins_s, ends_s in self.workload.stretches:
                if begins_s < until_s and ends_s > since_s:
                    # The bin before is a warm-up, in which chance queues form.
                    start = states[np.searchsorted(times_s, max(begins_s, since_s - self.bin_s))]
                    self.run_from(size, start, min(ends_s, until_s), scratch)
            found.append(scratch.sums[first : first + WINDOW_BINS].sum(axis=0))
            scratch.sums[max(0, first - 1) : first + WINDOW_BINS] = 0
            self.on_progress(0.5 + 0.5 * done / len(chosen.firsts))
        correct(course, chosen, np.array(found))
        course.longest_wait_s = max(course.longest_wait_s, scratch.longest_wait_s)
        course.windows, course.simulated = len(found), float(sum(each[Column.ARRIVED] for each in found))
