"""Compares the simulator's speed with plain SimPy models of the same fleets, on the same requests."""

import math
import time
from collections.abc import Generator
from pathlib import Path
from statistics import fmean, median
from typing import Any

import simpy

from benchmarks.report import Row, Table, at_least
from benchmarks.sizing.days import synthesized
from fleetops.sizing.performance.replica_model import ReplicaModel
from fleetops.sizing.simulation.fleet_model import FleetModel, Size
from fleetops.sizing.simulation.simulator import Simulator
from fleetops.sizing.simulation.workload import Workload

REQUESTS, HOURS, ROUNDS, SLOTS = 1_382_400, 3, 3, 16
MODELS = {
    "no slowdown": ReplicaModel(0, 1 / 8000, 0.03, 1155, 211),
    "1.5 times when full": ReplicaModel(0, 1 / 12_000, 0.02, 1155, 211, ((1, 1), (SLOTS, 1.5))),
}
Process = Generator[simpy.Event, Any, None]


class SimPyModel:
    """A process for each request, and a Resource for the slots."""

    def __init__(self, fleet_model: FleetModel, replicas: int) -> None:
        self.clock, self.latencies_s = simpy.Environment(), list[float]()
        self._slots = simpy.Resource(self.clock, replicas * fleet_model.slots)
        self._slowdowns = fleet_model.slowdowns
        self._batches: list[list[simpy.Process]] = [[] for _ in range(replicas)]

    def arrivals(self, workload: Workload) -> Process:
        for at_s, work_s in workload.stream(0, workload.seconds):
            if at_s < math.inf:
                yield self.clock.timeout(max(0, at_s - self.clock.now))
                self.clock.process(self._request(work_s))

    def _request(self, work_s: float) -> Process:
        arrived = self.clock.now
        with self._slots.request() as slot:
            yield slot
            if self._slowdowns[-1] == 1:
                yield self.clock.timeout(work_s)
            else:
                yield from self._share_a_replica(work_s)
        self.latencies_s.append(self.clock.now - arrived)

    def _share_a_replica(self, work_s: float) -> Process:
        batch, own = min(self._batches, key=len), self.clock.active_process
        assert own
        for other in batch:
            other.interrupt()
        batch.append(own)
        while work_s > 0:
            began, slowdown = self.clock.now, self._slowdowns[len(batch)]
            try:
                yield self.clock.timeout(work_s * slowdown)
                break
            except simpy.Interrupt:
                work_s -= (self.clock.now - began) / slowdown
        batch.remove(own)
        for other in batch:
            other.interrupt()


def measure_speed(traces: Path) -> Table:
    trace = synthesized(traces, "Azure day", REQUESTS).between(0, HOURS * 3600)
    rows: list[Row] = []
    targets = []
    for name, model in MODELS.items():
        fleet_model, ours_s, theirs_s = FleetModel(model, SLOTS, (70,), 1), [], []
        workload = Workload(trace, model)
        replicas = math.ceil(1.15 * workload.mean_work * fleet_model.slowdowns[-1] / SLOTS)
        for _ in range(ROUNDS):
            began = time.process_time()
            result = Simulator(fleet_model, workload).run(Size(replicas, replicas))
            ours_s.append(time.process_time() - began)
            began, simpy_model = time.process_time(), SimPyModel(fleet_model, replicas)
            simpy_model.clock.process(simpy_model.arrivals(workload))
            simpy_model.clock.run(workload.seconds)
            theirs_s.append(time.process_time() - began)
        rows.append(
            {
                "replicas": f"{replicas}, {name}",
                "requests/s": round(trace.total / median(ours_s)),
                "SimPy's": round(trace.total / median(theirs_s)),
                "mean latency, s": f"{result.latency_s:.3f}",
                "in SimPy": f"{fmean(simpy_model.latencies_s):.3f}",
            }
        )
        targets.append(at_least(f"times SimPy's speed, {name}", median(theirs_s) / median(ours_s), 5))
    method = (
        f"{trace.total:,.0f} requests, synthesized from {HOURS} h of the Azure day; medians of {ROUNDS} runs."
    )
    return Table(method, rows, targets)
