"""Reads and aggregates request logs as they stream by. The order of the rows makes no difference."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fleetops import durations
from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import Hints
from fleetops.sizing.importers.layout import Layout, gauge_of
from fleetops.sizing.importers.numbers import is_numeric
from fleetops.sizing.importers.rows import Rows
from fleetops.sizing.importers.span import coarse_enough_s, moment
from fleetops.sizing.importers.timestamps import TimeParser, holds_dates
from fleetops.sizing.importers.values import Values
from fleetops.sizing.traffic.trace import Floats, Gauge, Requests, Trace

MAX_KEPT = 3_000_000
SAMPLE = 200_000
# Rows are tallied this many at a time, because the tallies are copied whenever they grow.
BATCH = 500_000
# Sums of whole millionths are exact, in any order.
MILLION = 1e6
RESOLUTIONS_S = (86400, 3600, 1800, 900, 600, 300, 60, 30, 15, 10, 5)
# A silence is an outage if this many requests were expected in it.
MISSED = 5000


class Log:
    def __init__(self, queue_target_s: float) -> None:
        self.queue_target_s = queue_target_s
        self.total = 0
        self.waiting: list[tuple[Floats, dict[Gauge, Floats]]] = []
        # A row for each request: its time, prompt, output and service time.
        self.kept: list[Floats] = []
        self.start, self.step_s = 0.0, 1.0
        self.counts: Floats = np.zeros(0)
        self.sums: dict[Gauge, Floats] = {}
        self.known: dict[Gauge, Floats] = {}
        self.first, self.last = np.inf, -np.inf
        # The first and the last time in each file.
        self.files: list[tuple[float, float]] = []
        # The greatest number of seconds that divides the time between any two requests.
        self.divisor_s = 0

    def begin_file(self) -> None:
        self.files.append((np.inf, -np.inf))

    def add(self, times: Floats, gauges: dict[Gauge, Floats]) -> None:
        self.files[-1] = min(self.files[-1][0], times.min()), max(self.files[-1][1], times.max())
        if (waits := gauges.get(Gauge.QUEUE_TIME)) is not None:
            gauges[Gauge.LATE_SHARE] = np.where(np.isnan(waits), np.nan, waits > self.queue_target_s)
            if Gauge.LATENCY in gauges:
                gauges.setdefault(Gauge.SERVICE_TIME, np.maximum(gauges[Gauge.LATENCY] - waits, 0))
        unknown = np.full(len(times), np.nan)
        service_s = gauges.get(Gauge.SERVICE_TIME, gauges.get(Gauge.LATENCY, unknown))
        tokens = (gauges.get(gauge, unknown) for gauge in (Gauge.PROMPT_TOKENS, Gauge.OUTPUT_TOKENS))
        self.kept.append(np.column_stack([times, *tokens, service_s.round(6)]))
        self.total += len(times)
        apart = times - (times[0] if self.first == np.inf else self.first)
        self.divisor_s = (
            1 if (times % 1).any() else int(np.gcd.reduce(apart.astype(int), initial=self.divisor_s))
        )
        self.first, self.last = min(self.first, times.min()), max(self.last, times.max())
        self.waiting.append((times, gauges))
        if sum(len(times) for times, _ in self.waiting) >= BATCH:
            self.tally()

    def tally(self) -> None:
        step_s = coarse_enough_s(self.last - self.first)
        start = self.first // step_s * step_s
        steps = int((self.last - start) // step_s) + 1
        moved = ((self.start + np.arange(len(self.counts)) * self.step_s - start) // step_s).astype(int)
        self.counts = summed(moved, self.counts, steps)
        for tallies in (self.sums, self.known):
            for gauge in tallies:
                tallies[gauge] = summed(moved, tallies[gauge], steps)
        self.start, self.step_s = start, step_s
        for times, gauges in self.waiting:
            at = ((times - start) // step_s).astype(int)
            np.add.at(self.counts, at, 1.0)
            for gauge, values in gauges.items():
                if (known := ~np.isnan(values)).any():
                    if gauge not in self.sums:
                        self.sums[gauge], self.known[gauge] = np.zeros(steps), np.zeros(steps)
                    np.add.at(self.sums[gauge], at[known], np.round(values[known] * MILLION))
                    np.add.at(self.known[gauge], at[known], 1.0)
        self.waiting = []
        if self.total > MAX_KEPT:
            self.kept = [stable_sample(np.concatenate(self.kept))]

    def trace(self, dated: bool) -> Trace:
        self.tally()
        notes = []
        step_s = self.step_s
        # Without requests that share a time, round times are only a sparse or a made-up log.
        if self.divisor_s and self.counts.max() > 1:
            step_s = next(
                (each for each in RESOLUTIONS_S if not self.divisor_s % each and not each % step_s), step_s
            )
        if step_s > self.step_s:
            notes.append(f"The log's times are only to the nearest {durations.describe(step_s)}.")
        if self.total > MAX_KEPT:
            notes.append(f"Every request is counted, and their sizes come from a sample of {SAMPLE:,}.")
        every = slice(None, None, round(step_s / self.step_s))
        gauges = {}
        for gauge in sorted(self.sums):
            sums, known = self.sums.pop(gauge)[every], self.known.pop(gauge)[every]
            gauges[gauge] = sums / np.where(known, known, np.nan) / MILLION
        kept, self.kept = np.concatenate(self.kept), []
        order = in_order(kept)
        times, prompts, outputs, service_s = (column[order] for column in kept.T)
        requests = Requests(
            (times - self.start).round(6), prompts, outputs, service_s, np.full(len(order), np.nan)
        )
        complete = self.total <= MAX_KEPT and step_s == self.step_s
        counts = self.counts[every].copy()
        trace = Trace(
            float(self.start), float(step_s), counts, dated, requests, complete, gauges, tuple(notes)
        )
        return with_outages(trace, self.files)


def in_order(rows: Floats) -> NDArray[np.intp]:
    """Sorts by time, and then by the other columns. Sorting only the ties by those is much faster."""
    order = np.argsort(rows[:, 0], kind="stable")
    same = np.diff(rows[order, 0]) == 0
    tied = np.append(same, False) | np.insert(same, 0, False)
    order[tied] = order[tied][np.lexsort(rows[order[tied]].T[::-1])]
    return order


def summed(at: NDArray[np.intp], values: Floats, steps: int) -> Floats:
    return np.bincount(at, values, steps).astype(float, copy=False)


def stable_sample(rows: Floats) -> Floats:
    """Keeps the rows with the lowest hashes, so that sampling in batches gives the same sample."""
    if len(rows) <= SAMPLE:
        return rows
    hashes = np.zeros(len(rows), np.uint64)
    for column in rows.T:
        hashes ^= np.nan_to_num(column, nan=-1).view(np.uint64)
        # The finish of SplitMix64.
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(factor)
    return rows[np.argpartition(hashes, SAMPLE)[:SAMPLE]]


def with_outages(trace: Trace, files: Sequence[tuple[float, float]]) -> Trace:
    """Marks as gaps the silences that last four days, or a day between files, or cut into busy traffic."""
    counts, step_s = trace.counts, trace.step_s
    busy = np.flatnonzero(counts)
    edge, day = max(1, round(600 / step_s)), round(86400 / step_s)
    outages = []
    for at in np.flatnonzero((np.diff(busy) - 1) * step_s >= 3600):
        begin, end = busy[at] + 1, busy[at + 1]
        rate = min(counts[max(0, begin - edge) : begin].mean(), counts[end : end + edge].mean())
        expected = rate * (end - begin)
        middle = (begin + end) // 2
        usual = any(
            not counts[max(0, other - edge) : other + edge].any()
            for other in (middle + days * day for days in (-7, -1, 1, 7))
            if 0 <= other < len(counts) and not begin <= other < end
        )
        in_a_file = any(first <= trace.start + middle * step_s <= last for first, last in files)
        if end - begin >= (4 if in_a_file else 1) * day or (expected >= MISSED and not usual):
            outages.append((begin, end))
    if not outages:
        return trace
    for begin, end in outages:
        counts[begin:end] = np.nan
    length = durations.describe(sum(end - begin for begin, end in outages) * step_s)
    since = moment(trace.start * trace.dated + outages[0][0] * step_s, trace.dated)
    note = f"Silence of {length}, first from {since}, was taken as missing data."
    return replace(trace, notes=(*trace.notes, note))


class LoggedRequests:
    def __init__(self, layout: Layout, time_parser: TimeParser, values: Values, hints: Hints) -> None:
        self.kinds, self.time_parser, self.values, self.hints = dict(layout.kinds), time_parser, values, hints
        self.ends: TimeParser | None = None

    def read(self, rows: Rows, times: Floats) -> tuple[Floats, dict[Gauge, Floats]]:
        if rows.separator is None:
            self.notice_new_keys(rows)
        gauges = {
            gauge: self.values.read(rows, self.kinds, name)
            for name, kind in self.kinds.items()
            if (gauge := gauge_of(kind))
        }
        if names.is_end(self.time_parser.columns[0]):
            return (times - np.nan_to_num(gauges.get(Gauge.LATENCY, 0))).round(6), gauges
        if Gauge.LATENCY not in gauges:
            self.ends = self.ends or self.end_time_parser(rows)
            if self.ends:
                gauges[Gauge.LATENCY] = latencies_s(rows, times, self.ends)
        return times, gauges

    def notice_new_keys(self, rows: Rows) -> None:
        """Adds columns that first appear late, as a JSON key can."""
        for name in rows.names:
            kind = names.kind_of(name)
            if isinstance(kind, Gauge) and kind not in self.kinds.values() and is_numeric(rows.column(name)):
                self.kinds.setdefault(name, kind)

    def end_time_parser(self, rows: Rows) -> TimeParser | None:
        for name in filter(names.is_end, rows.names):
            if holds_dates(rows, name) or is_numeric(rows.column(name)):
                hints = replace(self.hints, day_first=self.time_parser.day_first)
                ends = TimeParser(rows, [name], hints, self.time_parser.reread)
                return ends if ends.dated == self.time_parser.dated else None
        return None


def latencies_s(rows: Rows, times: Floats, ends: TimeParser) -> Floats:
    ended = [any(map(str.isdigit, cell)) for cell in rows.column(ends.columns[0])]
    found = np.full(len(rows), np.nan)
    if any(ended):
        found[ended] = ends.read(rows.only(ended))
    return np.where(found >= times, (found - times).round(6), np.nan)
