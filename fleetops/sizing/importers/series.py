"""Turns counts, rates, counters and gauges into values that are constant over intervals."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import Kind, TrafficKind
from fleetops.sizing.importers.layout import TOKENS, Layout, gauge_of, is_regular
from fleetops.sizing.importers.rows import Rows, short
from fleetops.sizing.importers.timestamps import TimeParser
from fleetops.sizing.traffic.trace import Floats, Gauge

MAX_VALUES = 5_000_000
# A point further than this many steps from the next has a gap after it.
GAP_STEPS = 1.5
# So many evenly spaced values show that a column has a step of its own.
OWN_STEP_POINTS = 10
MAX_MEAN_TOKENS = 200_000
# The columns of a series' points.
LABEL, LINE, TIME, VALUE = range(4)


@dataclass(frozen=True)
class Levels:
    # None is traffic, in requests a second.
    gauge: Gauge | None
    # 0 if it has only one point.
    step_s: float
    # In order, and not overlapping.
    begins: Floats
    ends: Floats
    levels: Floats
    # A log's requests. None may be lost or made up where it covers only a part of a step.
    counted: bool = False


class Points:
    """One file's series, buffered whole, since a counter can be differenced only after sorting."""

    def __init__(self, layout: Layout, time_parser: TimeParser) -> None:
        self.layout, self.time_parser = layout, time_parser
        self.kinds = dict(layout.kinds)
        self.labels: dict[tuple[str, ...], int] = {}
        # By column, the points that have a value.
        self.columns: dict[str, list[Floats]] = {name: [] for name in layout.kinds}
        self.rows_step_s = 0.0
        self.notes: list[str] = []
        self.buffered = 0
        self.file = self.place = ""

    def add(self, rows: Rows, times: Floats, columns: dict[str, Floats]) -> None:
        if not self.file and is_regular(times) and not self.layout.labels:
            # Rows with empty cells still show the step.
            self.rows_step_s = usual_step_s(np.unique(times))
        self.file, self.place = rows.file, rows.place
        labels = [
            self.labels.setdefault(
                tuple(" ".join(cell.casefold().split()) for cell in cells), len(self.labels)
            )
            for cells in zip(*map(rows.column, self.layout.labels), strict=True)
        ]
        places = np.column_stack([labels or np.zeros(len(rows)), rows.lines, times])
        for name, values in columns.items():
            self.columns[name].append(np.column_stack([places, values])[~np.isnan(values)])
            self.buffered += len(self.columns[name][-1])
        if self.buffered > MAX_VALUES:
            raise Refusal(
                f"{rows.file} has over the limit of {MAX_VALUES:,} values in its series. "
                "Export it with a longer step, or choose with --series."
            )

    def levels(self, time_ends: bool | None) -> Iterator[Levels]:
        self.leave_out_totals()
        self.convert_token_sums()
        series = [
            (name, *self.in_order(name, points)) for name in self.kinds for points in self.by_label(name)
        ]
        for name in self.kinds:
            self.kinds[name] = self.checked_kind(name, [values for each, _, values in series if each == name])
        if time_ends is None:
            time_ends = (
                names.is_end(self.time_parser.columns[0])
                or any(map(names.is_from_prometheus, self.kinds))
                or TrafficKind.COUNTER in self.kinds.values()
            )
        steps_s = self.steps_s(series)
        for name, times, values in series:
            kind = self.kinds[name]
            step_s = steps_s[gauge_of(kind)]
            if not step_s and not gauge_of(kind):
                raise Refusal(
                    f"{self.file} has only one time, so its interval is unknown. Export a longer range."
                )
            if kind is TrafficKind.COUNT and not is_on_steps(times, step_s):
                raise Refusal(
                    f"{self.file} has counts in {short(name)!r} at uneven times, so their interval is "
                    "unknown. Count at even intervals, or give --means requests if each row is a request."
                )
            yield as_levels(kind, times, values, step_s, time_ends, names.window_s(name))

    def steps_s(self, series: list[tuple[str, Floats, Floats]]) -> dict[Gauge | None, float]:
        """Takes the step from the longest series of each kind, since a sparse one does not show it."""
        longest = {
            gauge_of(self.kinds[name]): times for name, times, _ in sorted(series, key=lambda x: len(x[1]))
        }
        shared_s = self.rows_step_s or usual_step_s(max(longest.values(), key=len, default=np.empty(0)))
        return {
            gauge: usual_step_s(times)
            if len(longest) > 1 and len(times) >= OWN_STEP_POINTS and is_regular(times)
            else shared_s
            for gauge, times in longest.items()
        }

    def leave_out_totals(self) -> None:
        """Drops rows that are labelled as totals, which would count the others twice."""
        for at, column in enumerate(self.layout.labels):
            totals = {cells: n for cells, n in self.labels.items() if names.TOTAL.fullmatch(cells[at])}
            if 0 < len(totals) < len(self.labels):
                for parts in self.columns.values():
                    parts[:] = [points[~np.isin(points[:, LABEL], list(totals.values()))] for points in parts]
                label = short(min(totals)[at])
                self.notes.append(f"Rows with {label!r} in {short(column)!r} were left out, as totals.")

    def convert_token_sums(self) -> None:
        """Divides tokens by the request count, if they look like an interval's sum and not a mean."""
        counted = [name for name in self.kinds if self.kinds[name] is TrafficKind.COUNT]
        for name, kind in self.kinds.items():
            if kind not in TOKENS or len(counted) != 1 or self.is_overridden(kind):
                continue
            counts, tokens = (np.concatenate(self.columns[each]) for each in (counted[0], name))
            counts = counts[counts[:, VALUE] > 0]
            _, here, there = np.intersect1d(tokens[:, LINE], counts[:, LINE], return_indices=True)
            tokens, counts = tokens[here], counts[there, VALUE]
            if not re.search(names.MEAN, names.key(name)) and are_sums(tokens[:, VALUE], counts):
                tokens[:, VALUE] /= counts
                self.columns[name] = [tokens]
                self.notes.append(
                    f"{short(name)!r} was taken as a sum; --means COLUMN={kind} says that it is a mean."
                )

    def is_overridden(self, kind: Kind) -> bool:
        return any(each is kind for _, each in self.layout.given)

    def by_label(self, name: str) -> list[Floats]:
        points = np.concatenate(self.columns.pop(name))
        if len(self.labels) < 2:
            return [points] if len(points) else []
        points = points[np.argsort(points[:, LABEL], kind="stable")]
        return list(filter(len, np.split(points, np.flatnonzero(np.diff(points[:, LABEL])) + 1)))

    def in_order(self, name: str, points: Floats) -> tuple[Floats, Floats]:
        _, lines, times, values = points.T
        order = np.argsort(times, kind="stable")
        if self.time_parser.zone_assumed:
            for row in order[1:][np.diff(times[order]) == 0]:
                times[row] = self.time_parser.local.other_fold(times[row])
            order = np.argsort(times, kind="stable")
        times, values = times[order], values[order]
        if self.kinds[name] is Gauge.COLD_START:
            return times, values
        repeated: NDArray[np.bool_] = np.diff(times, prepend=-np.inf) == 0
        if (differs := repeated & (np.diff(values, prepend=0) != 0)).any():
            first, second = lines[order[differs.argmax() - 1 :][:2]]
            raise Refusal(
                f"{self.file}, {self.place} {second:.0f} has the time of {self.place} {first:.0f} and "
                f"another value of {short(name)!r}. Remove one; or give --time-zone if the clocks went back, "
                "or --means requests if each row is a request."
            )
        return times[~repeated], values[~repeated]

    def checked_kind(self, name: str, series: list[Floats]) -> Kind:
        """Decides from its values whether a "total" column is per interval or cumulative."""
        kind = self.kinds[name]
        if (
            self.is_overridden(kind)
            or kind not in (TrafficKind.COUNT, TrafficKind.COUNTER)
            or "total" not in names.key(name)
            or not series
        ):
            return kind
        steps = np.concatenate([np.diff(values) for values in series])
        falls, rises = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
        if kind is TrafficKind.COUNT and not names.is_from_prometheus(name):
            return TrafficKind.COUNTER if rises >= 5 and falls <= rises / 10 else kind
        return TrafficKind.COUNT if falls >= 3 and falls > rises / 2 else kind


def are_sums(tokens: Floats, counts: Floats) -> bool:
    """Whether tokens are sums: they vary with the count, or are too large for one request."""
    if not len(tokens) or np.median(means := tokens / counts) < 1:
        return False
    steadier = means.std() / means.mean() < 0.8 * tokens.std() / tokens.mean()
    return bool(steadier or np.median(tokens) > MAX_MEAN_TOKENS)


def usual_step_s(times: Floats) -> float:
    steps = np.diff(times)
    if not len(steps):
        return 0
    # Gaps lengthen steps, so look among the shorter ones.
    step_s = float(np.median(steps[steps <= GAP_STEPS * np.quantile(steps, 0.25, method="lower")]))
    # Local days are 23 to 25 hours long.
    if (days := round(step_s / 86400)) and abs(step_s - days * 86400) <= 3600:
        return days * 86400
    return round(step_s) if step_s >= 0.95 else step_s


def is_on_steps(times: Floats, step_s: float) -> bool:
    steps = np.diff(times) / step_s
    return len(steps) < 3 or bool(np.mean(abs(steps - np.maximum(steps.round(), 1)) < 0.2) >= 0.7)


def as_levels(
    kind: Kind, times: Floats, values: Floats, step_s: float, time_ends: bool, window_s: float | None
) -> Levels:
    steps = np.diff(times)
    joined = steps <= GAP_STEPS * step_s
    if kind is Gauge.COLD_START:
        # An event is a moment, which falls in the step that it ends or begins.
        at = times - 1e-3 * time_ends
        return Levels(kind, step_s if is_regular(times) else 0, at, at, values)
    if kind is TrafficKind.COUNTER:
        # A counter that falls has begun again from zero.
        rises = np.where(np.diff(values) < 0, values[1:], np.diff(values))
        return Levels(None, step_s, times[:-1][joined], times[1:][joined], (rises / steps)[joined])
    lengths_s = np.insert(np.where(joined, steps, step_s), 0 if time_ends else len(steps), step_s or 1)
    begins = times - lengths_s * time_ends
    per_s = (
        {TrafficKind.COUNT: window_s or lengths_s, TrafficKind.PER_MINUTE: 60}.get(kind, 1)
        if isinstance(kind, TrafficKind)
        else 1
    )
    return Levels(gauge_of(kind), step_s, begins, begins + lengths_s, values / per_s)
