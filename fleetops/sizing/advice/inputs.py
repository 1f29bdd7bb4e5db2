"""Builds the inputs of advice. Each figure comes from a flag, or is measured, or is assumed and listed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fleetops import durations
from fleetops.errors import Refusal
from fleetops.fleets.models import DAY_S, DEFAULT_ROUTING
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.performance.fitting import fit_replica_model, timings_of
from fleetops.sizing.performance.replica_model import ReplicaModel
from fleetops.sizing.simulation.fleet_model import FleetModel, Size
from fleetops.sizing.traffic.trace import Gauge, Trace

ASSUMED_SLOTS, ASSUMED_COLD_START_S = 16, 70
# A mid-sized chat model on one GPU: when full, 8,000 prompt tokens a second and 30 ms an output token.
ASSUMED_MODEL = ReplicaModel(0, 1 / 12_000, 0.02, 1000, 200, ((1, 1), (ASSUMED_SLOTS, 1.5)))
# This share of a cycle counts as a whole one.
WHOLE_CYCLE = 0.95
MIN_TIMED = 30


@dataclass(frozen=True)
class FleetFacts:
    """What a fleet's configuration and history tell. Advice on a file has only what its flags give."""

    name: str = ""
    cycle_s: float = DAY_S
    time_zone: str = "UTC"
    present: Size | None = None
    slots: int | None = None
    queue_target_s: float | None = None
    cold_starts_s: Sequence[float] = ()
    profile: ReplicaModel | None = None
    queue_limit: int | None = None
    max_wait_s: float | None = None
    max_replicas: int | None = None
    # Only the ready replicas of an observed fleet are visible, so a prediction counts only those.
    observed: bool = False
    evidence: Sequence[int] = ()
    assumptions: Sequence[str] = ()


@dataclass(frozen=True)
class AdviceInputs:
    trace: Trace
    fleet_model: FleetModel
    facts: FleetFacts = field(default_factory=FleetFacts)
    assumptions: tuple[str, ...] = ()
    # Sentences on where the measured figures came from. They reveal volume, so they are never published.
    sources: tuple[str, ...] = ()


def inputs_of(trace: Trace, options: AdviceOptions, facts: FleetFacts) -> AdviceInputs:
    trace = last_cycles(trace, facts.cycle_s, options.cycles)
    assumed, sources = list(facts.assumptions), list[str]()
    slots = options.slots or facts.slots or (options.profile and options.profile.slots)
    if not slots:
        slots = ASSUMED_SLOTS
        assumed.append(f"A replica serves {slots} requests at once (--slots).")
    elif not options.slots:
        whose = "was stated or learned" if facts.slots else "the profile recommends"
        sources.append(f"A replica serves {slots} at once, as {whose} (--slots).")
    model = _replica_model(trace, options, facts, slots, assumed, sources)
    target_s = options.queue_target_s or facts.queue_target_s
    if not target_s:
        target_s = DEFAULT_ROUTING.queue_target_s
        assumed.append(f"99% of requests should wait under {target_s:g} s (--queue-target).")
    starts_s = _cold_starts(trace, options, facts, assumed, sources)
    # Where no router refuses requests, clients still time out.
    max_wait_s = facts.max_wait_s or max(DEFAULT_ROUTING.max_wait_s, 2 * target_s, 2 * max(starts_s))
    bare = replace(model, assumptions=())
    fleet_model = FleetModel(bare, slots, starts_s, target_s, facts.queue_limit, max_wait_s)
    if trace.step_s > 1 and not trace.complete:
        step = durations.describe(trace.step_s)
        assumed.append(f"Within each step of {step}, requests arrive at random at a constant rate.")
    return AdviceInputs(trace, fleet_model, facts, (*assumed, *model.assumptions), tuple(sources))


def last_cycles(trace: Trace, cycle_s: float, cycles: int) -> Trace:
    """Returns the trace's last whole cycles, so that no part counts twice, or all of a shorter trace."""
    if not trace.total:
        raise Refusal(" ".join([*trace.notes, "The traffic has no requests, so there is nothing to size."]))
    first, last = np.flatnonzero(~np.isnan(trace.counts))[[0, -1]].tolist()
    since_s, until_s = first * trace.step_s, (last + 1) * trace.step_s
    if whole := min(cycles, math.floor((until_s - since_s) / cycle_s + 1 - WHOLE_CYCLE)):
        since_s = max(since_s, until_s - max(whole * cycle_s, trace.step_s))
    if not (window := trace.between(since_s, until_s)).total:
        raise Refusal(f"The traffic has no requests in its last {whole} cycles. Include more with --cycles.")
    return window


def _replica_model(
    trace: Trace,
    options: AdviceOptions,
    facts: FleetFacts,
    slots: int,
    assumed: list[str],
    sources: list[str],
) -> ReplicaModel:
    timings = None if options.profile or options.service_time_s else timings_of(trace)
    if timings and (timings.weights.sum() >= MIN_TIMED or not facts.profile):
        if timings.weights.sum() < MIN_TIMED:
            assumed.append("Requests take as long as the very few that were timed.")
        model = fit_replica_model(timings, slots, facts.profile)
        sources.append(f"Service times are fitted to the traffic's own: {_describe_times(model, slots)}.")
        return model
    given = options.profile or (None if options.service_time_s else facts.profile)
    model, unknown = given or ASSUMED_MODEL, []
    for name, gauge in (("prompt", Gauge.PROMPT_TOKENS), ("output", Gauge.OUTPUT_TOKENS)):
        if (mean := _mean_tokens(trace, f"{name}_tokens", gauge)) is None:
            unknown.append(f"{getattr(model, f'{name}_tokens'):,.0f} {name} tokens")
        else:
            model = replace(model, **{f"{name}_tokens": mean})  # type: ignore[arg-type]
    if options.service_time_s:
        assumed.append("A request takes as long however full its replica is (--profile).")
        factor = options.service_time_s / model.typical_s
        times_s = (0, model.prompt_token_s * factor, model.output_token_s * factor)
        return ReplicaModel(*times_s, model.prompt_tokens, model.output_tokens)
    if unknown:
        assumed.append(f"A request has {' and '.join(unknown)} on average: the traffic does not say.")
    if given:
        sources.append(f"Service times are from the profile: {_describe_times(model, slots)}.")
    else:
        assumed.append(
            f"Alone, a replica prefills {1 / model.prompt_token_s:,.0f} tokens a second, and decodes a "
            f"token in {durations.describe(model.output_token_s)}: {_describe_times(model, slots)} "
            "(--profile or --service-time)."
        )
    return model


def _describe_times(model: ReplicaModel, slots: int) -> str:
    full_s = model.typical_s * float(model.slowdown_at(np.array([float(slots)]))[0])
    alone, full = durations.describe(model.typical_s), durations.describe(full_s)
    return f"a mean request takes {alone} alone, and {full} on a full replica"


def _mean_tokens(trace: Trace, column: str, gauge: Gauge) -> float | None:
    """Returns the mean per request. It prefers the gauge, since a sample over-represents quiet hours."""
    if not trace.complete and gauge in trace.gauges:
        means = trace.gauges[gauge]
        if (known := (trace.counts > 0) & ~np.isnan(means)).any() and means[known].any():
            return float(np.average(means[known], weights=trace.counts[known]))
    values = getattr(trace.requests, column)
    return float(np.nanmean(values)) if (values > 0).any() else None


def _cold_starts(
    trace: Trace, options: AdviceOptions, facts: FleetFacts, assumed: list[str], sources: list[str]
) -> tuple[float, ...]:
    if options.cold_start_s:
        return (options.cold_start_s,)
    seen = trace.gauges.get(Gauge.COLD_START, np.empty(0))
    if starts_s := tuple(facts.cold_starts_s) or tuple(seen[seen > 0][-50:].tolist()):
        median = durations.describe(float(np.median(starts_s)))
        drawn = f"Cold starts are drawn from the {len(starts_s)} measured, whose median is {median}."
        sources.append(drawn if len(starts_s) > 1 else f"A further replica is ready after {median}.")
        return starts_s
    assumed.append(f"A cold start takes {ASSUMED_COLD_START_S} s (--cold-start).")
    return (ASSUMED_COLD_START_S,)
