"""Turns counts, rates, counters and gauges into values that are constant over intervals."""

import re

import numpy as np
from numpy.typing import NDArray

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import TOKENS, Hints, Kind, TrafficKind
from fleetops.sizing.importers.layout import Layout, is_regular, role
from fleetops.sizing.importers.merging import Levels
from fleetops.sizing.importers.table import Column, Table, listed
from fleetops.sizing.traffic.trace import PER_REQUEST, Floats, Gauge

# A point further than this many steps from the next has a gap after it.
GAP_STEPS = 1.5
# So many evenly spaced values show that a column has a step of its own.
OWN_STEP_POINTS = 10
Rows = NDArray[np.intp]


class Series:
    """The view `kept`, in order of labels and time. Rows that differ in a label are of different series."""

    def __init__(self, table: Table, layout: Layout, hints: Hints) -> None:
        self.table, self.layout, self.hints, self.kinds = table, layout, hints, layout.kinds
        database, label = table.database, f"labels[:{len(layout.labels)}]" if layout.labels else "0"
        # Other text, such as a comment, tells series apart only if rows share their time or take turns.
        count = database.value("SELECT count(*) FROM kept")
        is_label = database.value(f"""SELECT count(DISTINCT (moment, {label})) < {count}
            OR avg(turn::INT) > 0.9 AND 2 * count(DISTINCT labels) <= {count}
            FROM (SELECT moment, labels, labels != lag(labels) OVER (ORDER BY moment) AS turn FROM kept)""")
        rank = f"dense_rank() OVER (ORDER BY ({'labels' if is_label else label}, 0))"
        query = f"SELECT line, {rank}, round(moment, 6), ended_at - moment FROM kept ORDER BY 2, 3, 1"
        self.lines, self.labels, self.times, self.lengths_s = database.arrays(query)
        numbers = database.arrays("SELECT unnest(numbers) FROM kept")[0].reshape(count, -1)
        self.columns = dict(zip(self.kinds, numbers[self.lines.argsort().argsort()].T, strict=True))
        step_s = self.shared_step_s(self.times[self.labels == np.bincount(self.labels.astype(int)).argmax()])
        scale: dict[Kind, float] = {TrafficKind.COUNT: 1, TrafficKind.RATE: step_s}
        scale[TrafficKind.PER_MINUTE] = step_s / 60
        counts = [self.columns[each] * scale[kind] for each, kind in self.kinds.items() if kind in scale]
        # The requests of each row, if it says.
        self.requests = np.nansum(counts, axis=0) if counts else np.zeros(count)

    def levels(self) -> list[Levels]:
        table, times = self.table, self.times
        for kind in sorted(TOKENS):
            if columns := [each for each in self.kinds if self.kinds[each] is kind]:
                self.divide_token_totals(columns, kind)
        series = [(column, rows) for column in self.kinds for rows in self.rows_by_label(column)]
        # The step is that of the longest series of each kind, since a sparse one does not show it.
        series.sort(key=lambda each: len(each[1]))
        longest = {role(self.kinds[column]): times[rows] for column, rows in series}
        shared_s = self.shared_step_s(max(longest.values(), key=len, default=times[:1]))
        steps_s = dict.fromkeys(longest, shared_s)
        for key, own in longest.items() if len(longest) > 1 and not table.format.blank_is_zero else ():
            steps_s[key] = usual_step_s(own) if len(own) >= OWN_STEP_POINTS and is_regular(own) else shared_s
        found = [self.levels_of(column, rows, steps_s[role(self.kinds[column])]) for column, rows in series]
        if table.format.blank_is_zero and TrafficKind in longest:
            ends = np.array([times.min(), times.max() + shared_s]) - shared_s * self.layout.time_ends
            found.append(Levels(None, shared_s, ends[:1], ends[1:], np.zeros(1)))
        if not (found := [each for each in found if len(each.levels)]):
            raise Refusal(f"{table.file} has no values in {listed([each.name for each in self.kinds])}.")
        if len(series) > len(longest):
            table.notes.append("Series of one kind were combined; --series chooses among them.")
        return found

    def shared_step_s(self, longest: Floats) -> float:
        # CloudWatch's console ends a label with its statistic and its period.
        period = re.search(r" Sum ([1-9]\d{0,5})$", "\n".join(self.table.names), re.M)
        if period and self.table.format.blank_is_zero:
            return int(period[1])
        if (self.lengths_s > 0).all() and np.ptp(self.lengths_s) <= 3600:
            # An interval may be written as ending a second before the next.
            length_s = float(np.median(self.lengths_s))
            return length_s - length_s % -60 if length_s % 60 >= 59 else length_s
        # Rows with empty cells still show the step.
        by_rows = self.table.format.blank_is_zero or (self.labels[-1] == 1 and is_regular(self.times))
        return usual_step_s(np.unique(self.times) if by_rows else longest)

    def is_given(self, kind: Kind) -> bool:
        return any(each is kind for _, each in self.layout.given)

    def divide_token_totals(self, columns: list[Column], kind: Kind) -> None:
        """Turns an interval's total of tokens into a mean. Asks if nothing says which it is."""
        total, name = np.nansum([self.columns[each] for each in columns], axis=0), columns[0].alias
        # Prometheus gives a mean as a sum over a count.
        is_mean = re.search(names.MEAN, names.key(names.unlabelled(name))) or re.search("_sum.*/", name)
        is_total = not is_mean and (re.search(names.SUM, name, re.I) or self.hints.token_totals)
        is_unsaid = is_total is None and TrafficKind in map(role, self.kinds.values())
        # A total has at least a token for each request.
        if is_unsaid and not self.is_given(kind) and np.mean(total >= self.requests) > 0.5:
            raise Refusal(
                f"{self.table.file}: {columns[0]} may be the tokens of all the requests in an interval, or "
                "those of the mean request. Give --tokens total or --tokens mean."
            )
        for each in columns if is_total else ():
            requests = np.where((self.requests > 0) & (self.columns[each] >= 0), self.requests, np.nan)
            self.columns[each] = total / requests
            each.used_as = f"{each.used_as} in total" if self.requests.any() else ""

    def rows_by_label(self, column: Column) -> list[Rows]:
        table, values, labels = self.table, self.columns[column], self.labels
        rows = np.flatnonzero(~np.isnan(values))
        repeated = (np.diff(self.times[rows], prepend=np.nan) == 0) & (np.diff(labels[rows], prepend=0) == 0)
        if repeated.any() and self.kinds[column] is not Gauge.COLD_START:
            if (differs := repeated & (np.diff(values[rows], prepend=0) != 0)).any():
                first, second = (table.place(int(at)) for at in self.lines[rows[differs.argmax() - 1 :][:2]])
                raise Refusal(
                    f"{table.file}, {second} has the time of {first} and another value of {column}. Remove "
                    "one. Or give --means COLUMN=label for a column that tells them apart, --time-zone if "
                    "the clocks went back, or --means requests if each row is a request."
                )
            table.left_out.setdefault("the time and the values of another", (int(repeated.sum()), []))
            rows = rows[~repeated]
        series = [each for each in np.split(rows, np.flatnonzero(np.diff(labels[rows])) + 1) if len(each)]
        is_known = table.format.names_its_fields or re.search(r"increase\(|^\w+:\w+|_total{", column.name)
        if not (is_known or self.is_given(self.kinds[column])):
            check_totals(table, column, self.kinds[column], [values[each] for each in series])
        return series

    def levels_of(self, column: Column, rows: Rows, step_s: float) -> Levels:
        kind, times, values = self.kinds[column], self.times[rows], self.columns[column][rows]
        steps, time_ends, file = np.diff(times), self.layout.time_ends, self.table.file
        if not step_s and isinstance(kind, TrafficKind):
            raise Refusal(f"{file} has only one time, so its interval is unknown. Export a longer range.")
        if kind is TrafficKind.COUNT and not is_on_steps(steps / step_s):
            raise Refusal(
                f"{file} has counts in {column} at uneven times, so their interval is unknown. Count at even "
                "intervals, or give --means requests if each row is a request."
            )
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
        begins, ends = times - lengths_s * time_ends, times + lengths_s * (not time_ends)
        if isinstance(kind, Gauge):
            weights = self.requests[rows] + 1e-3 if kind in PER_REQUEST and self.labels[-1] > 1 else None
            return Levels(kind, step_s, begins, ends, values, weights)
        per_s = {TrafficKind.COUNT: names.window_s(column.name) or lengths_s, TrafficKind.PER_MINUTE: 60}
        return Levels(None, step_s, begins, ends, values / per_s.get(TrafficKind(kind), 1))


def check_totals(table: Table, column: Column, kind: Kind, series: list[Floats]) -> None:
    """Asks if counts behave like a running total, or a running total like counts."""
    steps = np.concatenate([[], *map(np.diff, series)])
    rises, falls = int(np.sum(steps > 0)), int(np.sum(steps < 0))
    # A running total falls only where a server restarts: to little, or by that server's share.
    to_little = sum(int(np.sum(values[1:] < values[:-1] / 2)) for values in series)
    # Two rises may be chance, unless the name or a high start suggests a total.
    starts_high = len(steps) > 1 and all(values[0] > 0.9 * values[-1] for values in series)
    needed = 1 if starts_high or "total" in column.name.lower() else 3
    needed += 3 * to_little + 20 * (falls - to_little)
    falls_often = kind is TrafficKind.COUNTER and falls > max(1, rises / 5)
    if falls_often or (kind is TrafficKind.COUNT and rises >= needed):
        raise Refusal(
            f"{table.file}: {column} rises {rises:,} times and falls {falls:,}, so it may be a running total "
            "or each interval's own count. Give --means counter for the first, or --means count."
        )


def usual_step_s(times: Floats) -> float:
    if not len(steps := np.diff(times)):
        return 0
    # Gaps lengthen steps, so look among the shorter ones.
    step_s = float(np.median(steps[steps <= GAP_STEPS * np.quantile(steps, 0.25, method="lower")]))
    # Local days are 23 to 25 hours long.
    if (days := round(step_s / 86400)) and abs(step_s - days * 86400) <= 3600:
        return days * 86400
    return round(step_s) if step_s >= 0.95 else step_s


def is_on_steps(steps: Floats) -> bool:
    return len(steps) < 3 or bool(np.mean(abs(steps - np.maximum(steps.round(), 1)) < 0.2) >= 0.7)
