"""Resamples a log and any series onto one grid of time steps."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fleetops.sizing.traffic.trace import ADDITIVE, Floats, Gauge, Requests, Trace, with_measured_bursts

MAX_STEPS = 1_500_000


@dataclass(frozen=True)
class Levels:
    """A series whose value is constant over each of its intervals."""

    # None is traffic, in requests a second.
    gauge: Gauge | None
    # 0 if it has only one point.
    step_s: float
    # In order, and not overlapping.
    begins: Floats
    ends: Floats
    levels: Floats
    # The requests over which each value is a mean, if they are known.
    weights: Floats | None = None
    # A log's requests. None may be lost or made up where it covers only a part of a step.
    counted: bool = False


def coarse_enough_s(span_s: float, step_s: float = 1) -> float:
    return next(
        (step for step in (step_s, 10) if step >= step_s and span_s / step <= MAX_STEPS), max(step_s, 60)
    )


def merged(log: Trace | None, series: list[Levels], dated: bool) -> Trace:
    if log and not series:
        return log
    parts = [*series, *(levels_in(log) if log else [])]
    # The traffic's own steps set the grid, and gauges are resampled to it.
    traffic = [part for part in parts if part.gauge is None]
    leaders = traffic or [part for part in parts if part.gauge is not Gauge.COLD_START] or parts
    first, last = min(part.begins[0] for part in parts), max(part.ends[-1] for part in parts)
    coarsest_s = max(part.step_s for part in leaders)
    step_s = coarse_enough_s(last - first, max(1, coarsest_s or 60))
    anchor = min(round(part.begins[0]) for part in leaders if part.step_s == coarsest_s)
    # Local days are 23 to 25 hours long, and only hours fit them all.
    if step_s > 3600 and not step_s % 3600 and any(is_off_by_hours(part, anchor, step_s) for part in traffic):
        step_s = 3600
    start = min(anchor + step_s * edge(part, part.begins[0] - anchor, step_s, 0) for part in parts)
    steps = max(1, *(edge(part, part.ends[-1] - start, step_s, 1) for part in parts))
    edges = start + np.arange(steps + 1) * float(step_s)
    counts = (together(traffic, edges, add=True) * step_s).round(6)
    gauges = {
        gauge: together(found, edges, add=gauge in ADDITIVE).round(6)
        for gauge in Gauge
        if (found := [part for part in parts if part.gauge is gauge])
    }
    requests = Requests.none()
    if log:
        requests = replace(log.requests, arrived_s=log.requests.arrived_s + (log.start - start))
    complete = bool(log and log.complete and len(traffic) == 1)
    trace = Trace(
        float(start), float(step_s), counts, dated, requests, complete, gauges, log.notes if log else ()
    )
    return trace if complete else with_measured_bursts(trace)


def is_off_by_hours(part: Levels, anchor: float, step_s: float) -> bool:
    apart_s = part.begins - anchor
    return bool((apart_s % step_s).any() and not (apart_s % 3600).any())


def edge(part: Levels, at_s: float, step_s: float, side: int) -> int:
    """Returns the index of the grid edge at which a part begins (side 0) or ends (side 1)."""
    if part.gauge is Gauge.COLD_START:
        return math.floor(at_s / step_s) + side
    if part.counted:
        return (math.ceil if side else math.floor)(at_s / step_s)
    return math.floor(at_s / step_s + 0.5) if side else math.ceil(at_s / step_s - 0.5)


def levels_in(log: Trace) -> list[Levels]:
    found = []
    for gauge, levels in [(None, log.counts / log.step_s), *log.gauges.items()]:
        known = np.flatnonzero(~np.isnan(levels))
        begins = log.start + known * log.step_s
        ends = begins if gauge is Gauge.COLD_START else begins + log.step_s
        found.append(Levels(gauge, log.step_s, begins, ends, levels[known], counted=gauge is None))
    return found


def together(parts: list[Levels], edges: Floats, *, add: bool) -> Floats:
    """Returns the sum or the mean in each step, over the parts that have a value there."""
    total, known = np.zeros(len(edges) - 1), np.zeros(len(edges) - 1)
    for part in parts:
        # Only its own steps: a file may have a short series for each of thousands of pods.
        first, last = np.searchsorted(edges, [part.begins[0], part.ends[-1]], "right")
        own = slice(max(0, first - 2), last + 1)
        levels = on_grid(part, near := edges[own.start : own.stop + 1])
        weights = (
            1 if part.weights is None else np.nan_to_num(on_grid(replace(part, levels=part.weights), near))
        )
        total[own] += np.nan_to_num(levels) * weights
        known[own] += ~np.isnan(levels) * weights
    return total / np.where(known, 1 if add else known, np.nan)


def on_grid(part: Levels, edges: Floats) -> Floats:
    """Returns a part's mean in each step. Traffic is unknown in a step that it covers less than half of."""
    if part.gauge is Gauge.COLD_START:
        at = np.searchsorted(edges, part.begins, "right") - 1
        amounts, covered = (np.bincount(at, each, len(edges) - 1) for each in (part.levels, None))
        return amounts / np.where(covered, covered, np.nan)
    lengths_s = part.ends - part.begins
    at = np.maximum(np.searchsorted(part.begins, edges, "right") - 1, 0)
    into_s = np.clip(edges - part.begins[at], 0, lengths_s[at])

    def in_each_step(levels: Floats) -> Floats:
        before = np.concatenate([[0], np.cumsum(levels * lengths_s)])
        return np.diff(before[at]) + np.diff(levels[at] * into_s)

    covered_s = in_each_step(np.ones(len(lengths_s)))
    step_s = edges[1] - edges[0]
    if part.counted:
        covered_s = np.where(covered_s > 0, step_s, 0)
    least_s = 1e-3 if part.gauge else step_s / 2
    return np.maximum(in_each_step(part.levels), 0) / np.where(covered_s >= least_s, covered_s, np.nan)
