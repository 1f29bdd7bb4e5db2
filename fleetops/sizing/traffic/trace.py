"""The `Trace`: a period of traffic, whether it was measured here, read from a file or polled."""

from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from enum import StrEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from fleetops.sizing.traffic import bursts
from fleetops.sizing.traffic.bursts import Arrivals

Floats = NDArray[np.float64]
# The name of the arrivals' series. Other series are named by their Gauge.
COUNTS = "counts"
# Scaled-up traffic comes from more callers, who follow the trend and have bursts of their own within it.
TREND_S = 60
# A synthetic arrival copies one of this many nearby requests, so that the request mix follows the day.
NEIGHBOURS = 400


class Gauge(StrEnum):
    """A series besides the arrivals. Each value is a mean over its step, for the whole fleet."""

    # The replicas that take requests.
    READY = "ready"
    # The requests that an engine is working on. One that waits inside an engine is not running.
    RUNNING = "running"
    # The requests that wait, in a router or inside an engine.
    QUEUED = "queued"
    # The requests that were answered, failed or refused, a second. Routers and engines average over these.
    ENDED = "ended"
    # The requests that one replica runs while others wait inside it. Unknown while none is full.
    SLOTS = "slots"
    # From 0 to 1: the share of the replicas' KV cache that is in use.
    KV_USE = "kv-use"
    # The tokens that fit in one replica's KV cache.
    KV_TOKENS = "kv-tokens"
    # From 0 to 1: the time in which a queue stood, which requests can leave unmeasured.
    LOWER_BOUND = "lower-bound"

    # The rest are per request, and times are in seconds. In a log, a request belongs to the step of its
    # arrival. Routers and engines count it later: in the step of its end, though an engine counts TTFT and
    # ITL as it makes the token, and vLLM's CACHED_SHARE and SGLang's QUEUE_TIME as the request begins.

    # From arrival until an engine began on it, so including the wait inside the engine.
    QUEUE_TIME = "queue-time"
    # From 0 to 1: the requests that waited longer than the target, or were refused.
    LATE_SHARE = "late-share"
    # From 0 to 1: those known to have met the latency target then in force, and to have missed it.
    FIRST_TOKEN_MET = "first-token-met"
    FIRST_TOKEN_MISSED = "first-token-missed"
    TOKEN_MET = "token-met"
    TOKEN_MISSED = "token-missed"
    # From when an engine began on it until its last token.
    SERVICE_TIME = "service-time"
    # From arrival until its last token.
    LATENCY = "latency"
    # From arrival until its first token, so including the queue time.
    TTFT = "ttft"
    # The time between two tokens of an answer. It is a mean over tokens, so long answers weigh more.
    ITL = "itl"
    # Cached tokens included.
    PROMPT_TOKENS = "prompt-tokens"
    OUTPUT_TOKENS = "output-tokens"
    # From 0 to 1: the share of all prompt tokens that was found in the prefix cache.
    CACHED_SHARE = "cached-share"
    # Known only in a step in which a replica became ready.
    COLD_START = "cold-start"


SHARES = {Gauge.LATE_SHARE, Gauge.KV_USE, Gauge.LOWER_BOUND, Gauge.CACHED_SHARE}
SHARES |= {Gauge.FIRST_TOKEN_MET, Gauge.FIRST_TOKEN_MISSED, Gauge.TOKEN_MET, Gauge.TOKEN_MISSED}
# These add up over servers; the other gauges are averaged.
ADDITIVE = {Gauge.READY, Gauge.RUNNING, Gauge.QUEUED, Gauge.ENDED}
OF_REPLICAS = {Gauge.READY, Gauge.SLOTS, Gauge.KV_USE, Gauge.KV_TOKENS, Gauge.COLD_START}
PER_REQUEST = set(Gauge) - OF_REPLICAS - {Gauge.RUNNING, Gauge.QUEUED, Gauge.ENDED, Gauge.LOWER_BOUND}


@dataclass(frozen=True)
class Requests:
    """Single requests, in order of arrival. NaN is unknown."""

    # From the trace's start.
    arrived_s: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    # From the end of `queue_s` until its last token. Where `queue_s` is unknown, it includes any wait.
    service_s: Floats
    # The requests in flight on its replica when it began, itself included.
    concurrency: Floats
    # The wait before an engine began on it, in a router and inside the engine.
    queue_s: Floats = field(default_factory=lambda: np.empty(0))
    # From its arrival, so including any wait.
    first_token_s: Floats = field(default_factory=lambda: np.empty(0))
    # The part of `prompt_tokens` that was found in the prefix cache.
    cached_tokens: Floats = field(default_factory=lambda: np.empty(0))

    def __post_init__(self) -> None:
        for name in ("queue_s", "first_token_s", "cached_tokens"):
            if not len(getattr(self, name)):
                object.__setattr__(self, name, np.broadcast_to(np.nan, len(self)))

    @classmethod
    def none(cls) -> Self:
        return cls(*(np.empty(0) for _ in fields(cls)))

    def __len__(self) -> int:
        return len(self.arrived_s)

    @property
    def began_s(self) -> Floats:
        """When an engine began on each: at its arrival, if its wait is unknown."""
        return np.asarray(self.arrived_s + np.nan_to_num(self.queue_s))

    @property
    def ended_s(self) -> Floats:
        return np.asarray(self.began_s + self.service_s)

    @property
    def latency_s(self) -> Floats:
        return np.asarray(self.service_s + np.nan_to_num(self.queue_s))

    def pick(self, which: slice | NDArray[np.bool_] | NDArray[np.intp]) -> Self:
        return type(self)(*(getattr(self, each.name)[which] for each in fields(self)))


@dataclass(frozen=True)
class Trace:
    # Unix time; 0 where the source has no dates.
    start: float
    step_s: float
    # The requests that arrived in each step. NaN is a gap: nothing is known there.
    counts: Floats
    dated: bool = True
    requests: Requests = field(default_factory=Requests.none)
    # Whether `requests` has every counted request, or only a uniform sample.
    complete: bool = False
    # Each is as long as `counts`.
    gauges: dict[Gauge, Floats] = field(default_factory=dict)
    # Sentences that tell the user how the source was interpreted.
    notes: tuple[str, ...] = ()
    # The mean number of requests that arrive together. It applies where the times themselves are unknown.
    burst_size: float = 1

    @property
    def span_s(self) -> float:
        return len(self.counts) * self.step_s

    @property
    def period(self) -> tuple[datetime, datetime]:
        return datetime.fromtimestamp(self.start, UTC), datetime.fromtimestamp(self.start + self.span_s, UTC)

    @property
    def series(self) -> dict[str, Floats]:
        return {COUNTS: self.counts} | {gauge.value: values for gauge, values in self.gauges.items()}

    @property
    def known_s(self) -> float:
        return float(np.count_nonzero(~np.isnan(self.counts)) * self.step_s)

    @property
    def total(self) -> float:
        return float(np.nansum(self.counts))

    @property
    def lower_bound(self) -> Floats:
        """The share of each step in which demand is only a lower bound. NaN in a gap."""
        stated = self.gauge(Gauge.LOWER_BOUND)
        # Counts of unknown origin may be of finished requests. A log has every arrival.
        assumed = (self.gauge(Gauge.QUEUED) >= 1) & (not len(self.requests))
        return np.where(np.isnan(self.counts), np.nan, np.where(np.isnan(stated), assumed, stated))

    @property
    def lower_bound_share(self) -> float:
        return float(np.nanmean(self.lower_bound)) if self.gauges and self.known_s else 0

    def gauge(self, name: Gauge) -> Floats:
        """Returns a gauge's values, all NaN if the trace lacks it."""
        return self.gauges[name] if name in self.gauges else np.full(len(self.counts), np.nan)

    def mean(self, name: Gauge) -> float | None:
        """Returns a gauge's mean over its requests, or over time if it is not per request."""
        values, weights = self.gauge(name), np.ones(len(self.counts))
        if name in PER_REQUEST:
            ended = self.gauge(Gauge.ENDED) * self.step_s
            # Where no request is counted, as with llama.cpp, all steps weigh the same.
            weights = np.nan_to_num(np.where(np.isnan(ended), self.counts, ended)) + 1e-9
        known = ~np.isnan(values)
        return float(np.average(values[known], weights=weights[known])) if known.any() else None

    def steps_at(self, times_s: Floats) -> NDArray[np.intp]:
        """Returns the index of the step that contains each offset, or of the nearest step."""
        return np.clip(times_s // self.step_s, 0, len(self.counts) - 1).astype(np.intp)

    def between(self, since_s: float, until_s: float) -> Self:
        """Returns the part between two offsets from the start, rounded to whole steps."""
        first, last = (
            min(max(0, round(at / self.step_s)), len(self.counts))
            for at in (since_s, min(until_s, self.span_s))
        )
        since_s = first * self.step_s
        kept = self.requests.pick(
            slice(*np.searchsorted(self.requests.arrived_s, [since_s, last * self.step_s]))
        )
        return replace(
            self,
            start=self.start + since_s,
            counts=self.counts[first:last],
            requests=replace(kept, arrived_s=kept.arrived_s - since_s),
            gauges={name: values[first:last] for name, values in self.gauges.items()},
        )


def filled(values: Floats, otherwise: float) -> Floats:
    """Replaces each NaN by linear interpolation, or by `otherwise` if no value is known."""
    known = np.flatnonzero(~np.isnan(values))
    if not len(known):
        return np.full(len(values), otherwise, float)
    return np.asarray(np.interp(np.arange(len(values)), known, values[known]))


def moving_mean(values: Floats, reach: int) -> Floats:
    """Returns the mean of the known values within `reach` steps of each step, or NaN if there are none."""
    sums, known = (np.concatenate([[0], np.nancumsum(each)]) for each in (values, ~np.isnan(values)))
    places = np.arange(len(values))
    low, high = np.maximum(0, places - reach), np.minimum(len(values), places + reach + 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray((sums[high] - sums[low]) / (known[high] - known[low]))


def with_measured_bursts(trace: Trace) -> Trace:
    """Sets `burst_size` from a sample of requests whose times are exact."""
    times_s = trace.requests.arrived_s
    size = bursts.measured_size(times_s, trace.steps_at(times_s), trace.counts, trace.step_s)
    return replace(trace, burst_size=size)


def arrival_times(
    trace: Trace, since_s: float, until_s: float, *, scale: float = 1.0, seed: int = 0
) -> tuple[Floats, NDArray[np.intp]]:
    """Returns offsets from the trace's start, and the index of the request that each copies, or -1.

    Another scale has more or fewer bursts, of the same size. Adjoining periods add up to the whole one.
    """
    until_s = min(until_s, trace.span_s)
    if trace.step_s >= TREND_S and not trace.complete:
        found = bursts.synthesized(
            lambda steps: trace.counts[steps] * scale, trace.step_s, trace.burst_size, since_s, until_s, seed
        )
    elif scale == 1:
        found = _real(trace, since_s, until_s) + _unsampled(trace, since_s, until_s, 1, seed)
    else:
        found = _scaled(trace, since_s, until_s, scale, seed)
    found = found.between(since_s, until_s)
    known, rows, new = trace.requests.arrived_s, found.rows, found.rows < 0
    if width := min(NEIGHBOURS, len(known)):
        lowest = np.clip(np.searchsorted(known, found.times_s[new]) - width // 2, 0, len(known) - width)
        rows[new] = lowest + (bursts.draws(found.ids[new], seed, "row") * width).astype(np.intp)
    return found.times_s, rows


def _scaled(trace: Trace, since_s: float, until_s: float, scale: float, seed: int) -> Arrivals:
    windows = bursts.windows_around(~np.isnan(trace.counts), trace.step_s, TREND_S, since_s, until_s)
    if not len(windows):
        return Arrivals.none()
    first_s, last_s = windows[0, 0], windows[-1, 1]
    real, (whole, share) = _real(trace, first_s, last_s), divmod(scale, 1)
    part = Arrivals.none()
    if share:
        part = bursts.thinned(real, windows, share, seed) + _unsampled(trace, first_s, last_s, share, seed)
    if not whole:
        return part
    original = real + _unsampled(trace, first_s, last_s, 1, seed)
    return (
        original
        + bursts.shifted(original, windows, range(1, int(whole)), since_s, until_s, seed)
        + bursts.shifted(part, windows, range(1), since_s, until_s, seed)
    )


def _sampled_whole(trace: Trace, first: int, last: int) -> tuple[NDArray[np.bool_], NDArray[np.intp]]:
    """Returns whether the sample has each step's every request at its exact time, and the steps' rows."""
    counts, known = trace.counts[first:last], trace.requests.arrived_s
    edges_s = np.arange(first, first + len(counts) + 1) * trace.step_s
    low, high = np.searchsorted(known, edges_s[[0, -1]])
    rows = low + np.searchsorted(known[low:high], edges_s)
    whole = (np.diff(rows) == counts) & (counts > 0)
    # A time on the edge of a step may have been rounded to it.
    whole[whole] = known[rows[:-1][whole]] > edges_s[:-1][whole]
    return whole, rows


def _real(trace: Trace, since_s: float, until_s: float) -> Arrivals:
    rows = np.arange(*np.searchsorted(trace.requests.arrived_s, [since_s, until_s]))
    if len(rows) and not trace.complete:
        whole, edges = _sampled_whole(trace, int(since_s // trace.step_s), int(until_s // trace.step_s) + 1)
        rows = rows[whole.repeat(np.diff(edges))[rows - edges[0]]]
    return Arrivals(trace.requests.arrived_s[rows], rows, bursts.hashed(rows, "real"))


def _unsampled(trace: Trace, since_s: float, until_s: float, share: float, seed: int) -> Arrivals:
    if trace.complete:
        return Arrivals.none()

    def counts_of(steps: slice) -> Floats:
        return np.where(_sampled_whole(trace, steps.start, steps.stop)[0], 0, trace.counts[steps])

    return bursts.synthesized(counts_of, trace.step_s, trace.burst_size, since_s, until_s, seed, share)


def trend(trace: Trace, first: int, last: int) -> Floats:
    """Returns the counts of these steps, smoothed over a minute. A gap counts as zero."""
    reach = int(TREND_S / 2 // trace.step_s)
    start = max(0, first - reach)
    counts = trace.counts[start : last + reach]
    means = moving_mean(counts, reach)
    return np.where(np.isnan(counts), 0, means)[first - start : last - start]
