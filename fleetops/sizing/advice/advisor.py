"""Simulates the present, fixed, hybrid and fully autoscaled plans, and recommends one."""

import math
from collections.abc import Callable

from fleetops.errors import Refusal
from fleetops.fleets.proposals import MAX_REPLICAS
from fleetops.sizing.advice.inputs import WHOLE_CYCLE, AdviceInputs
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.advice.replica_loss import simulate_loss
from fleetops.sizing.advice.results import Advice, AdviceWindow, Option, Plan, curves_of
from fleetops.sizing.advice.search import Search
from fleetops.sizing.simulation.fleet_model import Size
from fleetops.sizing.simulation.result import Column, SimulationResult
from fleetops.sizing.simulation.simulator import Simulator
from fleetops.sizing.simulation.windows import WINDOW_BINS
from fleetops.sizing.simulation.workload import Workload
from fleetops.times import stamp

ASSUMED_PRICE = 2
# The share of replica-hours that autoscaling must save over a fixed size, and that other changes must save.
MIN_AUTOSCALING_SAVING, MIN_SAVING = 0.15, 0.05
TYPICAL_RUNS = 7
# Traffic that would fill this many times the largest possible fleet is refused as a likely mistake.
MAX_OVERLOAD = 5


def advise(
    inputs: AdviceInputs, options: AdviceOptions, progress: Callable[[float], None] = lambda _: None
) -> Advice:
    workload = Workload(inputs.trace, inputs.fleet_model.pace, scale=options.scale, seed=options.seed)
    simulator = Simulator(inputs.fleet_model, workload, every_request=options.every_request)
    search = Search(simulator)
    # The number of runs is not known in advance, so progress approaches 1 asymptotically.
    simulator.on_progress = lambda done: progress(-math.expm1(-2 * (search.runs + done) / TYPICAL_RUNS))
    if (peak := search.demand_slots.max() / inputs.fleet_model.slots) > MAX_OVERLOAD * MAX_REPLICAS:
        raise Refusal(
            f"The peak would fill {peak:,.0f} replicas, and a fleet can have at most {MAX_REPLICAS:,}. "
            "Check --scale, --slots, the service time, and how the file's columns were read (--means)."
        )
    limit = min(filter(None, (options.max_replicas, inputs.facts.max_replicas, MAX_REPLICAS)))
    needed = search.best_fixed()
    fixed, ceiling = min(needed, limit), min(search.ceiling_over(needed), limit)
    sizes = {Plan.PRESENT: inputs.facts.present, Plan.FIXED: Size(fixed, fixed)}
    if ceiling > 1:
        # If the limit is below the fixed size, no floor keeps the target, so take the highest.
        floor = _hybrid_floor(search, fixed, ceiling) if needed <= limit else ceiling - 1
        sizes[Plan.HYBRID] = Size(floor, ceiling)
    sizes[Plan.FULL] = Size(0, ceiling)
    price = ASSUMED_PRICE if options.price is None else options.price
    plans = [_option(plan, size, search, inputs, price) for plan, size in sizes.items() if size]
    results = {each.plan: search.simulate(each.size) for each in plans}
    window = _window(inputs, workload, results[Plan.FIXED])
    assumed = [f"A replica-hour costs {price} (--price)."] if options.price is None else []
    return Advice(
        fleet=inputs.facts.name,
        window=window,
        scale=options.scale,
        price=price,
        max_replicas=limit if limit < MAX_REPLICAS else None,
        system=inputs.fleet_model,
        options=plans,
        recommended=choose(plans, window.cycles, limit),
        needed=needed if needed <= MAX_REPLICAS else None,
        mean_work=workload.mean_work,
        sources=[*inputs.trace.notes, *inputs.sources],
        assumptions=[*inputs.assumptions, *assumed],
        evidence=list(inputs.facts.evidence),
        curves=curves_of(simulator, results, inputs.facts.time_zone),
        lower_bound=inputs.trace.lower_bound_share > 0,
    )


def choose(plans: list[Option], cycles: float, limit: int) -> Plan:
    """Returns the simplest plan that keeps the target, unless another saves enough to be worth it."""
    by_plan = {each.plan: each for each in plans}
    best = fixed = by_plan[Plan.FIXED]
    if cycles >= WHOLE_CYCLE:
        for other in (each for each in plans if each.plan in (Plan.HYBRID, Plan.FULL)):
            saving = MIN_AUTOSCALING_SAVING if best is fixed else MIN_SAVING
            if other.keeps_target and other.replica_hours <= (1 - saving) * best.replica_hours:
                best = other
    present = by_plan.get(Plan.PRESENT)
    if not present or present.ceiling > limit:
        return best.plan
    is_as_good = present.keeps_target and (1 - MIN_SAVING) * present.replica_hours < best.replica_hours
    return Plan.PRESENT if is_as_good or present.size == best.size else best.plan


def mean_replicas(result: SimulationResult, *, observed: bool) -> float:
    return round(result.ratio(Column.READY_S if observed else Column.REPLICA_S, Column.SECONDS), 2)


def within_percent(share: float) -> float:
    """Returns a share as a percentage, rounded down so that a miss never reads as 99%."""
    return math.floor(10_000 * share + 1e-6) / 100


def _hybrid_floor(search: Search, fixed: int, ceiling: int) -> int:
    floor = search.best_floor(fixed, ceiling)
    full, hybrid = search.simulate(Size(0, ceiling)), search.simulate(Size(floor, ceiling))
    would_win = full.keeps_target and full.replica_hours <= (1 - MIN_SAVING) * hybrid.replica_hours
    # If full autoscaling never reached 0, a floor at its lowest count saves as much and risks no cold start.
    return int(full.min_replicas) if would_win and 1 <= full.min_replicas < floor else floor


def _option(plan: Plan, size: Size, search: Search, inputs: AdviceInputs, price: float) -> Option:
    result = search.simulate(size)
    return Option(
        plan=plan,
        floor=size.floor,
        ceiling=size.ceiling,
        keeps_target=result.keeps_target,
        replica_hours=round(result.replica_hours, 3),
        cost=round(result.replica_hours * price, 2),
        within_percent=within_percent(result.within),
        launches=round(result.total(Column.LAUNCHES)),
        mean_replicas=mean_replicas(result, observed=inputs.facts.observed),
        mean_latency_s=round(result.latency_s, 3),
        losing_one=simulate_loss(search.simulator, size, result, search.peak_s),
    )


def _window(inputs: AdviceInputs, workload: Workload, result: SimulationResult) -> AdviceWindow:
    trace, facts = inputs.trace, inputs.facts
    return AdviceWindow(
        since=stamp(round(trace.start)) if trace.dated else None,
        until=stamp(round(trace.start + trace.span_s)) if trace.dated else None,
        seconds=trace.span_s,
        cycle_s=facts.cycle_s,
        time_zone=facts.time_zone,
        cycles=round(workload.trace.known_s / facts.cycle_s, 3),
        coverage_percent=round(100 * trace.known_s / trace.span_s, 1),
        requests=round(trace.total * workload.scale),
        windows=result.windows,
        window_s=result.bin_s * WINDOW_BINS if result.windows else 0,
    )
