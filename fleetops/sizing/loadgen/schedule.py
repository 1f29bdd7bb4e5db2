"""Which requests a replay sends, and when."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.loadgen.client import MAX_TOKENS
from fleetops.sizing.loadgen.open_loop import Arrival
from fleetops.sizing.loadgen.profiling import ProfilePlan
from fleetops.sizing.traffic.trace import Floats, Gauge, Trace, arrival_times

# The result of every request is kept in memory.
MAX_REQUESTS = 2_000_000
# One process cannot send faster than this.
MAX_PER_S = 2000


@dataclass(frozen=True)
class Length:
    """The user's override of prompt or output tokens: an exact number, or a cap."""

    exactly: int | None = None
    cap: int | None = None


@dataclass(frozen=True)
class Schedule:
    """The arrivals of a replay. Creating one raises Refusal if the load is empty or too large."""

    trace: Trace
    speed: float = 1
    scale: float = 1
    seed: int = 0
    skip_s: float = 0  # In trace time.
    limit_s: float = math.inf  # In wall-clock time.
    prompt: Length = Length()
    output: Length = Length()

    @property
    def until_s(self) -> float:
        return min(self.trace.span_s, self.skip_s + self.limit_s * self.speed)

    @property
    def duration_s(self) -> float:
        return (self.until_s - self.skip_s) / self.speed

    @cached_property
    def expected(self) -> float:
        return float(np.diff(self._expected_by(np.array([self.skip_s, self.until_s])))[0])

    @cached_property
    def peak_per_s(self) -> float:
        """The request rate in the busiest ten seconds or so."""
        edges = np.linspace(self.skip_s, self.until_s, min(10**6, max(1, int(self.duration_s / 10))) + 1)
        return float(np.diff(self._expected_by(edges)).max() / (edges[1] - edges[0]) * self.speed)

    def __post_init__(self) -> None:
        if self.duration_s <= 0:
            raise Refusal(f"--skip passes the end of the trace, which lasts {self.trace.span_s:,.0f} s.")
        if not self.expected:
            raise Refusal("The trace has no request in that time. Choose another with --skip and --for.")
        if self.peak_per_s > MAX_PER_S:
            raise Refusal(
                f"That is {self.peak_per_s:,.0f} requests a second at the peak, and a replay sends at most "
                f"{MAX_PER_S:,}. Lower --scale or --speed."
            )
        if self.expected > MAX_REQUESTS:
            raise Refusal(
                f"That is {self.expected:,.0f} requests, and a replay sends at most {MAX_REQUESTS:,}. "
                "Send a part with --for, or lower --scale."
            )

    def has(self, gauge: Gauge) -> bool:
        return self._mean_tokens(gauge) is not None

    def __iter__(self) -> Iterator[Arrival]:
        times, rows = arrival_times(self.trace, self.skip_s, self.until_s, scale=self.scale, seed=self.seed)
        steps = self.trace.steps_at(times)

        def lengths(gauge: Gauge, length: Length, default: int) -> Floats:
            """Uses each request's own count, or else its step's mean, or else the trace's."""
            tokens = np.full(len(times), np.nan)
            tokens[rows >= 0] = self._of_requests(gauge)[rows[rows >= 0]]
            if gauge in self.trace.gauges:
                tokens = np.where(np.isnan(tokens), self.trace.gauges[gauge][steps], tokens)
            tokens = np.nan_to_num(tokens, nan=self._mean_tokens(gauge) or default)
            return np.asarray(tokens.clip(length.exactly or 1, length.exactly or length.cap or MAX_TOKENS))

        return zip(
            (times - self.skip_s) / self.speed,
            lengths(Gauge.PROMPT_TOKENS, self.prompt, ProfilePlan.prompt_tokens),
            lengths(Gauge.OUTPUT_TOKENS, self.output, ProfilePlan.output_tokens),
            strict=True,
        )

    def _expected_by(self, times_s: Floats) -> Floats:
        trace = self.trace
        if trace.complete:
            return np.asarray(np.searchsorted(trace.requests.arrived_s, times_s) * self.scale, np.float64)
        totals = np.concatenate([[0], np.nancumsum(trace.counts)])
        return np.asarray(np.interp(times_s / trace.step_s, np.arange(len(totals)), totals) * self.scale)

    def _of_requests(self, gauge: Gauge) -> Floats:
        requests = self.trace.requests
        return requests.prompt_tokens if gauge == Gauge.PROMPT_TOKENS else requests.output_tokens

    def _mean_tokens(self, gauge: Gauge) -> float | None:
        for values in (self._of_requests(gauge), self.trace.gauges.get(gauge, np.empty(0))):
            if not np.isnan(values).all():
                return float(np.nanmean(values))
        return None
