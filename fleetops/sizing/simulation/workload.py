"""Turns a trace into arrival times and work. A request's work is its service time alone on a replica."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np

from fleetops.sizing.performance.replica_model import ReplicaModel
from fleetops.sizing.traffic.trace import (
    NEIGHBOURS,
    TREND_S,
    Floats,
    Gauge,
    Trace,
    arrival_times,
    filled,
    moving_mean,
    trend,
)

# A gap up to this long is filled from the traffic around it. A longer one is left out.
MAX_BRIDGED_S = 120
# The coefficient of variation of work, if the trace has no lengths. Chat traces have about 0.8.
ASSUMED_CV = 0.8
# Work comes from token counts if they correlate this well with the measured times.
MIN_CORRELATION = 0.7
# A mean of this few requests is mostly noise, so it gets half weight.
PRIOR_REQUESTS = 20
MIN_WORK_S = 1e-5
CHUNK_REQUESTS = 50_000
# Arrivals are cached between runs for workloads of up to this many requests.
MAX_CACHED = 2_000_000

Stream = Iterator[tuple[float, float]]


class Workload:
    def __init__(self, trace: Trace, model: ReplicaModel, *, scale: float = 1, seed: int = 0) -> None:
        self.trace, self.scale, self.seed = _bridge_short_gaps(trace), scale, seed
        self._works_s, by_tokens = _works_of(trace, model)
        self._typical_s = _typical_works(trace, model, self._works_s)
        self._cache: dict[tuple[float, float], tuple[Floats, Floats]] = {}
        relative = self._works_s / self._typical_s[self.trace.steps_at(trace.requests.arrived_s)]
        # E[work²] / E[work]², which is 1 plus the squared coefficient of variation.
        self.second_moment = float(np.mean(relative**2)) if len(relative) else 1 + ASSUMED_CV**2
        # A sample of requests can miss the minutes in which they run long. The steps' mean tokens show those.
        self._means_s = _step_mean_works(trace, model) if by_tokens else np.full(len(trace.counts), np.nan)
        self._drift = _drift_of(trace, self._means_s / self._typical_s)
        self._typical_s = self._typical_s * self._drift

    @property
    def total(self) -> float:
        return self.trace.total * self.scale

    @cached_property
    def segments(self) -> list[tuple[float, float]]:
        """The (start, end) of each period between the trace's gaps."""
        known = np.concatenate([[0], ~np.isnan(self.trace.counts), [0]])
        edges = np.flatnonzero(np.diff(known)) * self.trace.step_s
        whole = [(math.floor(since), math.ceil(until)) for since, until in edges.reshape(-1, 2).tolist()]
        return [(float(since), float(until)) for since, until in whole]

    @cached_property
    def seconds(self) -> int:
        return math.ceil(self.trace.span_s)

    @cached_property
    def expected(self) -> Floats:
        """The cumulative requests expected by each whole second, without random variation."""
        return self._by_second(trend(self.trace, 0, len(self.trace.counts)) * self.scale)

    @cached_property
    def expected_work_s(self) -> Floats:
        return self._by_second(trend(self.trace, 0, len(self.trace.counts)) * self.scale * self._typical_s)

    @property
    def mean_work(self) -> float:
        """The mean number of slots that the workload would keep busy if there were no slowdown."""
        return float(self.expected_work_s[-1] / self.trace.known_s)

    @cached_property
    def arrived(self) -> Floats:
        """The cumulative requests that have arrived by each whole second, with random variation."""
        rng, expected = np.random.default_rng(self.seed), np.diff(self.expected)
        if self.trace.complete:
            original = np.bincount(self.trace.requests.arrived_s.astype(np.intp), minlength=self.seconds)
        elif self.trace.step_s <= 1:
            original = np.diff(self._by_second(np.nan_to_num(self.trace.counts)).round()).astype(np.intp)
        else:
            original = rng.poisson(expected / self.scale)
        counts = rng.binomial(original[: self.seconds], min(1, self.scale))
        counts += rng.poisson(expected * max(0, 1 - 1 / self.scale))
        return np.concatenate([[0.0], np.cumsum(counts)])

    def typical_work_s(self, times_s: Floats) -> Floats:
        """Returns the mean work of a request around each time."""
        return np.asarray(self._typical_s[self.trace.steps_at(times_s)])

    def stream(self, since_s: float, until_s: float) -> Stream:
        """Yields (arrival time, work), the same in every run. It ends with an arrival at infinity."""
        totals = np.arange(self.expected[int(since_s)], self.expected[int(until_s)], CHUNK_REQUESTS)
        ends = np.searchsorted(self.expected, totals)
        # Cut only between steps, so that each step keeps its own count.
        cuts = np.unique(ends[1:] // self.trace.step_s * self.trace.step_s)
        edges = [since_s, *cuts[(cuts > since_s) & (cuts < until_s)].tolist(), until_s]
        chunks = map(self._chunk, edges[:-1], edges[1:])
        pairs = (zip(times.tolist(), works.tolist(), strict=True) for times, works in chunks)
        return chain(chain.from_iterable(pairs), [(math.inf, 0.0)])

    def in_progress(self, at_s: float, count: int) -> tuple[Floats, Floats]:
        """Draws running requests, among which long ones are likelier: their work, and the share left."""
        rng = np.random.default_rng([self.seed, round(at_s), 1])
        works_s = self.sample_works(at_s, 4 * count + 1)
        return rng.choice(works_s, count, p=works_s / works_s.sum()), rng.random(count)

    def sample_works(self, at_s: float, count: int) -> Floats:
        rng = np.random.default_rng([self.seed, round(at_s), 2])
        if not len(self._works_s):
            return self._synthetic_works(np.full(count, at_s), rng)
        place = np.searchsorted(self.trace.requests.arrived_s, at_s)
        nearby = rng.choice(self._works_s[max(0, place - NEIGHBOURS) : place + NEIGHBOURS], count)
        return np.asarray(nearby * self._drift[self.trace.steps_at(np.array(at_s))])

    def _chunk(self, since_s: float, until_s: float) -> tuple[Floats, Floats]:
        if chunk := self._cache.get((since_s, until_s)):
            return chunk
        times_s, rows = arrival_times(self.trace, since_s, until_s, scale=self.scale, seed=self.seed)
        rng = np.random.default_rng([self.seed, round(since_s), 3])
        works_s = (
            self._sampled_works(times_s, rows) if len(self._works_s) else self._synthetic_works(times_s, rng)
        )
        chunk = times_s, works_s
        if self.total <= MAX_CACHED:
            self._cache[since_s, until_s] = chunk
        return chunk

    def _sampled_works(self, times_s: Floats, rows: np.ndarray) -> Floats:
        steps, works_s = self.trace.steps_at(times_s), self._works_s[rows]
        drifted = np.asarray(works_s * self._drift[steps])
        if self.scale > 1 or self.trace.complete:
            return drifted
        # These replace the step's real requests, so scale them to the step's mean.
        _, step, counts = np.unique(steps, return_inverse=True, return_counts=True)
        exact = works_s * self._means_s[steps] * (counts / np.bincount(step, works_s))[step]
        return np.where(np.isnan(exact), drifted, exact)

    def _synthetic_works(self, times_s: Floats, rng: np.random.Generator) -> Floats:
        shape = ASSUMED_CV**-2
        return np.maximum(
            MIN_WORK_S, self.typical_work_s(times_s) * rng.gamma(shape, 1 / shape, len(times_s))
        )

    def _by_second(self, by_step: Floats) -> Floats:
        totals = np.concatenate([[0], np.cumsum(by_step)])
        steps = np.arange(self.seconds + 1) / self.trace.step_s
        return np.asarray(np.interp(steps, np.arange(len(totals)), totals))


def _bridge_short_gaps(trace: Trace) -> Trace:
    unknown = np.isnan(trace.counts)
    if not unknown.any():
        return trace
    counts, around = trace.counts.copy(), filled(moving_mean(trace.counts, int(30 // trace.step_s)), 0)
    rng = np.random.default_rng(0)
    for first, last in np.flatnonzero(np.diff(np.concatenate([[0], unknown, [0]]))).reshape(-1, 2):
        if first > 0 and last < len(counts) and (last - first) * trace.step_s <= MAX_BRIDGED_S:
            counts[first:last] = rng.poisson(around[first:last])
    return replace(trace, counts=counts)


def _works_of(trace: Trace, model: ReplicaModel) -> tuple[Floats, bool]:
    """Returns each request's work (empty if lengths are unknown), and whether it came from token counts."""
    requests = trace.requests
    prompt = filled(requests.prompt_tokens, model.prompt_tokens)
    output = filled(requests.output_tokens, model.output_tokens)
    by_tokens = np.maximum(MIN_WORK_S, model.alone_s(prompt, output))
    has_tokens = not (np.isnan(requests.prompt_tokens) & np.isnan(requests.output_tokens)).all()
    if np.isnan(requests.service_s).all():
        return (by_tokens, True) if has_tokens else (np.empty(0), False)
    known = ~np.isnan(requests.service_s)
    timed = (requests.service_s / model.slowdown_at(filled(requests.concurrency, 1)))[known] + MIN_WORK_S
    if (
        not (np.ptp(by_tokens[known]) and np.ptp(timed))
        or np.corrcoef(by_tokens[known], timed)[0, 1] < MIN_CORRELATION
    ):
        # Keep the differences between the measured times, and take their mean from the model.
        by_tokens[known] = timed * by_tokens[known].mean() / timed.mean()
        return by_tokens, False
    return by_tokens, True


def _step_mean_works(trace: Trace, model: ReplicaModel) -> Floats:
    """Returns each step's mean work, if the trace has only a sample of requests and has mean tokens."""
    prompt, output = (trace.gauges.get(each) for each in (Gauge.PROMPT_TOKENS, Gauge.OUTPUT_TOKENS))
    if trace.complete or prompt is None or output is None:
        return np.full(len(trace.counts), np.nan)
    return np.maximum(MIN_WORK_S, model.alone_s(prompt, output))


def _drift_of(trace: Trace, ratios: Floats) -> Floats:
    """Averages the steps' ratios over the requests of a minute. It is 1 where no ratio is known."""
    radius = int(TREND_S / 2 // trace.step_s)
    excess = trace.counts * (ratios - 1)
    requests = moving_mean(np.where(np.isnan(excess), np.nan, trace.counts), radius)
    return np.asarray(
        1 + np.nan_to_num(moving_mean(excess, radius) / (requests + PRIOR_REQUESTS / (2 * radius + 1)))
    )


def _typical_works(trace: Trace, model: ReplicaModel, works_s: Floats) -> Floats:
    steps = len(trace.counts)
    if len(works_s):
        middles = (np.arange(steps) + 0.5) * trace.step_s
        radius = max(NEIGHBOURS, len(works_s) // steps) // 2
        return np.asarray(np.interp(middles, trace.requests.arrived_s, moving_mean(works_s, radius)))
    prompt = filled(trace.gauge(Gauge.PROMPT_TOKENS), model.prompt_tokens)
    output = filled(trace.gauge(Gauge.OUTPUT_TOKENS), model.output_tokens)
    return np.maximum(MIN_WORK_S, model.alone_s(prompt, output))
