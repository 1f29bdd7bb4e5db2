"""The simulated runs in few enough points for a chart."""

from collections.abc import Mapping
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from fleetops.sizing.advice.results import Curves, Plan
from fleetops.sizing.simulation.result import Column, Course
from fleetops.sizing.simulation.simulator import Simulator
from fleetops.sizing.traffic.trace import Floats, Trace

POINTS = 180


def curves_of(simulator: Simulator, courses: Mapping[Plan, Course], time_zone: str) -> Curves:
    workload, any_course = simulator.workload, courses[Plan.FIXED]
    firsts = np.arange(0, len(any_course.sums), -(-len(any_course.sums) // POINTS))
    edges_s = np.append(firsts * any_course.bin_s, workload.seconds)

    def summed(course: Course, column: Column) -> Floats:
        return np.add.reduceat(course[column], firsts)

    def late_percent(course: Course) -> list[float | None]:
        late = summed(course, Column.LATE)
        return points(100 * late, np.maximum(np.maximum(late, summed(course, Column.ARRIVED)), seconds > 0))

    seconds, system = summed(any_course, Column.SECONDS), simulator.system
    full_slot_s = np.diff(workload.work_due_s[edges_s]) * system.stretches[-1]
    return Curves(
        times=[_label(workload.trace, at_s, time_zone) for at_s in edges_s[:-1].tolist()],
        requests_a_second=points(np.diff(workload.due[edges_s]), seconds),
        demand=points(full_slot_s / system.slots, seconds),
        replicas={plan: points(summed(each, Column.REPLICA_S), seconds) for plan, each in courses.items()},
        late_percent={plan: late_percent(each) for plan, each in courses.items()},
    )


def points(amounts: Floats, per: Floats | float = 1) -> list[float | None]:
    """Ratios in three digits. Where there is nothing to divide, or to divide by, there is a gap."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return [float(f"{each:.3g}") if np.isfinite(each) else None for each in amounts / per]


def _label(trace: Trace, at_s: float, time_zone: str) -> str:
    seconds = trace.span_s < 3 * 3600
    if not trace.dated:
        days, hours, minutes = int(at_s // 86400), int(at_s % 86400 // 3600), int(at_s % 3600 // 60)
        clock = f"{hours}:{minutes:02}" + f":{int(at_s % 60):02}" * seconds
        return f"day {days + 1}, {clock}" if trace.span_s > 86400 else clock
    moment = datetime.fromtimestamp(trace.start + at_s, ZoneInfo(time_zone))
    return f"{moment:%H:%M:%S}" if seconds else f"{moment.day} {moment:%b %H:%M}"
