"""Resamples scraped series to fixed steps.

PromQL's rate() would need a window of several scrapes, which smooths bursts away, and it extrapolates at the
ends of a replica's life. These sums are exact for any scrape interval.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fleetops.sizing.prometheus.client import TimeSeries
from fleetops.sizing.traffic.trace import Floats

# A replica that misses one scrape still counts as present.
SCRAPES_UNTIL_GONE = 2.5
# A counter is followed across a gap this long, so this much is read on either side of an interval.
MARGIN_S = 300
DEFAULT_INTERVAL_S = 15


def interval_of(found: Iterable[TimeSeries]) -> float:
    medians = [np.median(np.diff(each.times)) for each in found if len(each.times) > 2]
    return float(max(medians, default=DEFAULT_INTERVAL_S))


@dataclass(frozen=True)
class Grid:
    # The steps' edges, in whole seconds of Unix time.
    edges: Floats
    scrape_s: float

    def widened(self, steps: int) -> "Grid":
        step_s = self.edges[1] - self.edges[0]
        return replace(self, edges=self.edges[0] + step_s * np.arange(-steps, len(self.edges) + steps))

    def stretches(self, samples: TimeSeries) -> Floats:
        """Returns the first and last scrape time of each unbroken stretch of a series."""
        breaks = np.flatnonzero(self._unbroken(samples) == 0)
        return np.column_stack(
            [samples.times[np.append(0, breaks + 1)], samples.times[np.append(breaks, -1)]]
        )

    def present(self, replicas: Iterable[Sequence[TimeSeries]]) -> Floats:
        """Counts the replicas that had a series in each second. The result has a row for each step."""
        seconds = np.arange(self.edges[0], self.edges[-1]) + 0.5
        total = np.zeros(len(seconds))
        for series in replicas:
            is_present = np.zeros(len(seconds), bool)
            for samples in series:
                # On average, a replica starts and stops halfway between two scrapes.
                stretches = self.stretches(samples) + np.array([-0.5, 0.5]) * self.scrape_s
                for first, last in np.searchsorted(seconds, stretches):
                    is_present[first:last] = True
            total += is_present
        return total.reshape(len(self.edges) - 1, -1)

    def seen(self, series: Sequence[TimeSeries]) -> NDArray[np.bool_]:
        """Returns whether any of the series was there in each step."""
        return np.asarray(self.present([series]).any(axis=1))

    def during(self, samples: TimeSeries, others: Iterable[TimeSeries]) -> TimeSeries:
        """Keeps the samples from the time in which any of the others was scraped."""
        kept = np.zeros(len(samples.times), bool)
        for each in others:
            for first, last in self.stretches(each) + np.array([-0.5, 0.5]) * self.scrape_s:
                kept |= (first <= samples.times) & (samples.times <= last)
        return replace(samples, times=samples.times[kept], values=samples.values[kept])

    def increase(self, counters: Iterable[TimeSeries]) -> Floats:
        total = np.zeros(len(self.edges) - 1)
        for each in counters:
            rises = np.diff(each.values)
            rises = np.where(rises < 0, each.values[1:], rises)
            total += self._spread(each, rises * (np.diff(each.times) <= MARGIN_S))
        return total

    def change(self, gauges: Iterable[TimeSeries]) -> Floats:
        changes = (self._spread(each, np.diff(each.values) * self._unbroken(each)) for each in gauges)
        return sum(changes, np.zeros(len(self.edges) - 1))

    def mean(self, gauges: Iterable[TimeSeries]) -> Floats:
        """Returns the mean of the gauges' sum in each step."""
        total = np.zeros(len(self.edges) - 1)
        for each in gauges:
            areas = (each.values[1:] + each.values[:-1]) / 2 * np.diff(each.times)
            total += self._spread(each, areas * self._unbroken(each))
        return total / np.diff(self.edges)

    def _unbroken(self, samples: TimeSeries) -> Floats:
        return (np.diff(samples.times) <= SCRAPES_UNTIL_GONE * self.scrape_s).astype(float)

    def _spread(self, samples: TimeSeries, between_scrapes: Floats) -> Floats:
        so_far: Floats = np.interp(self.edges, samples.times, np.append(0, np.cumsum(between_scrapes)))
        return np.diff(so_far)
