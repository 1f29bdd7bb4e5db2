"""Compares the ways to size a fleet, and chooses one."""

import math
from collections.abc import Callable

from fleetops.errors import Refusal
from fleetops.fleets.proposals import MAX_REPLICAS
from fleetops.sizing.advice.inputs import NEARLY_WHOLE, AdviceInputs
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.advice.replica_loss import lose_one
from fleetops.sizing.advice.results import Advice, AdviceWindow, Option, Plan, curves_of
from fleetops.sizing.advice.search import Search
from fleetops.sizing.simulation.fleet_model import Size
from fleetops.sizing.simulation.result import Column, SimulationResult
from fleetops.sizing.simulation.simulator import Simulator
from fleetops.sizing.simulation.windows import WINDOW_BINS
from fleetops.sizing.simulation.workload import Workload
from fleetops.times import stamp

ASSUMED_PRICE = 2
# Of the replica-hours: what a control loop must save, and what any other change must.
WORTH_A_LOOP, WORTH_A_CHANGE = 0.15, 0.05
USUAL_RUNS = 7
# Times the slots of the largest fleet.
MOST_OVERLOAD = 5


def advise(
    basis: AdviceInputs, question: AdviceOptions, progress: Callable[[float], None] = lambda _: None
) -> Advice:
    workload = Workload(basis.trace, basis.system.pace, scale=question.scale, seed=question.seed)
    simulator = Simulator(basis.system, workload, every_request=question.every_request)
    search = Search(simulator)
    # How many runs a search takes is not known beforehand, so the later ones count for less.
    simulator.on_progress = lambda done: progress(-math.expm1(-2 * (search.runs + done) / USUAL_RUNS))
    if (peak := search.demand_slots.max() / basis.system.slots) > MOST_OVERLOAD * MAX_REPLICAS:
        raise Refusal(
            f"The peak would fill {peak:,.0f} replicas, and a fleet has up to {MAX_REPLICAS:,}. "
            "Check --scale, --slots and the service time, and what the file's numbers were taken to mean."
        )
    limit = min(filter(None, (question.max_replicas, basis.known.most_replicas, MAX_REPLICAS)))
    needed = search.best_fixed()
    fixed, ceiling = min(needed, limit), min(search.ceiling_over(needed), limit)
    sizes = {Plan.PRESENT: basis.known.present, Plan.FIXED: Size(fixed, fixed)}
    if ceiling > 1:
        # Where even the fixed size is too small, no floor is high enough.
        floor = _hybrid_floor(search, fixed, ceiling) if needed <= limit else ceiling - 1
        sizes[Plan.HYBRID] = Size(floor, ceiling)
    sizes[Plan.FULL] = Size(0, ceiling)
    price = ASSUMED_PRICE if question.price is None else question.price
    options = [_option(plan, size, search, basis, price) for plan, size in sizes.items() if size]
    courses = {each.plan: search.course(each.size) for each in options}
    window = _window(basis, workload, courses[Plan.FIXED])
    assumed = [f"A replica-hour costs {price} (--price)."] * (question.price is None)
    return Advice(
        fleet=basis.known.name,
        window=window,
        scale=question.scale,
        price=price,
        max_replicas=limit if limit < MAX_REPLICAS else None,
        system=basis.system,
        options=options,
        recommended=choose(options, window.cycles, limit),
        needed=needed if needed <= MAX_REPLICAS else None,
        mean_work=workload.mean_work,
        sources=[*basis.trace.notes, *basis.sources],
        assumptions=[*basis.assumptions, *assumed],
        evidence=list(basis.known.evidence),
        curves=curves_of(simulator, courses, basis.known.time_zone),
    )


def choose(options: list[Option], cycles: float, limit: int) -> Plan:
    """The simplest that keeps the target, unless another saves enough to pay for itself."""
    by_plan = {each.plan: each for each in options}
    best = fixed = by_plan[Plan.FIXED]
    if cycles >= NEARLY_WHOLE:
        for other in (each for each in options if each.plan in (Plan.HYBRID, Plan.FULL)):
            saving = WORTH_A_LOOP if best is fixed else WORTH_A_CHANGE
            if other.keeps_target and other.replica_hours <= (1 - saving) * best.replica_hours:
                best = other
    present = by_plan.get(Plan.PRESENT)
    if not present or present.ceiling > limit:
        return best.plan
    is_as_good = present.keeps_target and (1 - WORTH_A_CHANGE) * present.replica_hours < best.replica_hours
    return Plan.PRESENT if is_as_good or present.size == best.size else best.plan


def mean_replicas(course: SimulationResult, *, observed: bool) -> float:
    return round(course.each(Column.READY_S if observed else Column.REPLICA_S, Column.SECONDS), 2)


def within_percent(share: float) -> float:
    """Rounded down, so that a miss never reads as 99%."""
    return math.floor(10_000 * share + 1e-6) / 100


def _hybrid_floor(search: Search, fixed: int, ceiling: int) -> int:
    floor = search.best_floor(fixed, ceiling)
    full, hybrid = search.course(Size(0, ceiling)), search.course(Size(floor, ceiling))
    would_win = full.keeps_promise and full.replica_hours <= (1 - WORTH_A_CHANGE) * hybrid.replica_hours
    # A fleet that never emptied saves as much with a floor at its lowest count, and risks no cold start.
    return int(full.fewest) if would_win and 1 <= full.fewest < floor else floor


def _option(plan: Plan, size: Size, search: Search, basis: AdviceInputs, price: float) -> Option:
    course = search.course(size)
    return Option(
        plan=plan,
        floor=size.floor,
        ceiling=size.ceiling,
        keeps_target=course.keeps_promise,
        replica_hours=round(course.replica_hours, 3),
        cost=round(course.replica_hours * price, 2),
        within_percent=within_percent(course.within),
        launches=round(course.total(Column.LAUNCHES)),
        mean_replicas=mean_replicas(course, observed=basis.known.observed),
        mean_latency_s=round(course.latency_s, 3),
        losing_one=lose_one(search.simulator, size, course, search.peak_s),
    )


def _window(basis: AdviceInputs, workload: Workload, course: SimulationResult) -> AdviceWindow:
    trace, known = basis.trace, basis.known
    return AdviceWindow(
        since=stamp(round(trace.start)) if trace.dated else None,
        until=stamp(round(trace.start + trace.span_s)) if trace.dated else None,
        seconds=trace.span_s,
        cycle_s=known.cycle_s,
        time_zone=known.time_zone,
        cycles=round(workload.trace.known_s / known.cycle_s, 3),
        coverage_percent=round(100 * trace.known_s / trace.span_s, 1),
        requests=round(trace.total * workload.scale),
        windows=course.windows,
        window_s=course.bin_s * WINDOW_BINS if course.windows else 0,
    )
