"""A stretch of traffic, whether it was measured here, read from a file or polled."""

from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


class Gauge(StrEnum):
    """What may be known besides the arrivals. Each is a mean over its step, for the whole fleet."""

    READY = "ready"
    # Requests that hold a slot, and that wait for one.
    RUNNING = "running"
    QUEUED = "queued"
    # The rest of these are for one request, and times are in seconds.
    QUEUE_TIME = "queue-time"
    # From 0 to 1: those that waited longer than the target, or were refused.
    LATE_SHARE = "late-share"
    SERVICE_TIME = "service-time"
    LATENCY = "latency"
    PROMPT_TOKENS = "prompt-tokens"
    OUTPUT_TOKENS = "output-tokens"
    # Known only in a step in which a replica became ready.
    COLD_START = "cold-start"


@dataclass(frozen=True)
class Requests:
    """Single requests, in order of arrival. NaN is unknown."""

    # From the trace's start.
    arrived_s: Floats
    prompt_tokens: Floats
    output_tokens: Floats
    # How long it held its slot.
    service_s: Floats
    # The requests on its replica as it began, itself included.
    company: Floats

    @classmethod
    def none(cls) -> Self:
        return cls(*(np.empty(0) for _ in fields(cls)))

    def __len__(self) -> int:
        return len(self.arrived_s)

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
    # Whether `requests` has every one that `counts` counts, or only a fair sample.
    complete: bool = False
    # Each is as long as `counts`.
    gauges: dict[Gauge, Floats] = field(default_factory=dict)
    # How the source was understood, in sentences for its user.
    notes: tuple[str, ...] = ()

    @property
    def span_s(self) -> float:
        return len(self.counts) * self.step_s

    @property
    def known_s(self) -> float:
        return float(np.count_nonzero(~np.isnan(self.counts)) * self.step_s)

    @property
    def total(self) -> float:
        return float(np.nansum(self.counts))

    def gauge(self, name: Gauge) -> Floats:
        """One that it lacks is unknown in every step."""
        return self.gauges[name] if name in self.gauges else np.full(len(self.counts), np.nan)

    def steps_at(self, times_s: Floats) -> NDArray[np.intp]:
        """The step that holds each time from its start, or the nearest."""
        return np.clip(times_s // self.step_s, 0, len(self.counts) - 1).astype(np.intp)

    def between(self, since_s: float, until_s: float) -> Self:
        """The whole steps nearest to these times, which count from its start."""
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
    """Each unknown is drawn from the known on either side."""
    known = np.flatnonzero(~np.isnan(values))
    if not len(known):
        return np.full(len(values), otherwise, float)
    return np.asarray(np.interp(np.arange(len(values)), known, values[known]))


def moving_mean(values: Floats, reach: int) -> Floats:
    """Of the known values within so many places. NaN where there are none."""
    sums, known = (np.concatenate([[0], np.nancumsum(each)]) for each in (values, ~np.isnan(values)))
    places = np.arange(len(values))
    low, high = np.maximum(0, places - reach), np.minimum(len(values), places + reach + 1)
    with np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray((sums[high] - sums[low]) / (known[high] - known[low]))
