"""Decides what a table's columns mean, and whether it is a request log or time series."""

import re
from dataclasses import dataclass

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.arrivals import arrival_in, later_moments, time_columns
from fleetops.sizing.importers.hints import DURATIONS, TOKENS, Detail, Hints, Kind, Moment, TrafficKind
from fleetops.sizing.importers.table import Column, Table, listed
from fleetops.sizing.importers.times import Times
from fleetops.sizing.importers.values import duration_unit_s
from fleetops.sizing.traffic.trace import ADDITIVE, Floats, Gauge

Kinds = dict[Column, Kind]
ENDED_BY = {Moment.SCHEDULED: Gauge.QUEUE_TIME, Moment.FIRST_TOKEN: Gauge.TTFT, Moment.ENDED: Gauge.LATENCY}


@dataclass
class Layout:
    time: Times
    marks: Moment
    kinds: Kinds
    # The columns whose values tell series apart.
    labels: list[Column]
    # The --means that applied.
    given: list[tuple[str | None, Kind]]
    moments: dict[Moment, Times]
    is_log: bool = False
    # Whether the time is that of a request's or an interval's end.
    time_ends: bool = False

    def without(self, *unwanted: object) -> Kinds:
        return {each: kind for each, kind in self.kinds.items() if not {kind, type(kind)} & {*unwanted}}


def layout_of(table: Table, hints: Hints, patterns: list[str], *, alone: bool) -> Layout:
    """A column of numbers is read only if its name has all the `patterns`."""
    given = [(wanted, kind) for wanted, kind in hints.means if wanted and table.named(wanted)]
    named = {column: kind for wanted, kind in given for column in table.named(wanted or "")}
    found = time_columns(table, named, hints)
    time, marks = arrival_in(table, found, hints)
    taken = {*time.parts, *(times.first for times in found), *named}
    others = [each for each in table.columns if each not in taken]
    labels = [*filter(is_label, others), *(each for each in named if named[each] is Detail.LABEL)]
    numeric = [each for each in others if not is_label(each) and is_wanted(each, patterns)]
    if patterns and not numeric and not named:
        raise Refusal(f"No series in {table.file} matches --series. It has {listed(table.names, 12)}.")
    roles = set(map(role, named.values()))
    kinds = {each: kind for each, kind in recognised(table, numeric).items() if role(kind) not in roles}
    layout = Layout(time, marks, kinds | named, labels, [*given], {})
    # Beside single requests, a rate is the one that a load generator was set to.
    is_set = marks is Moment.ARRIVED and TOKENS & set(kinds.values()) and not given
    layout.kinds = layout.without(Moment, Detail.LABEL, Detail.IGNORE, TrafficKind.RATE if is_set else None)
    layout.is_log = looks_like_log(table, numeric, layout)
    apply_means(table, layout, numeric, dict(hints.means).get(None), alone=alone)
    if layout.is_log:
        layout.moments, layout.labels = later_moments(table, found, time, marks, hints), []
        # A duration with no unit is not needed if the times give it.
        needless = [kind for each, kind in layout.kinds.items() if not duration_unit_s(table, each, hints)]
        layout.kinds = layout.without(*{*needless} & set(map(ENDED_BY.get, layout.moments)))
    else:
        ends = [
            each for each in found if found[each] is Moment.ENDED is not marks and each.dated == time.dated
        ]
        layout.moments, layout.kinds = {Moment.ENDED: ends[0]} if ends else {}, layout.without(Detail)
        # Beside a count, "total_duration" may be the sum over its requests.
        for each in set(layout.kinds) - set(named):
            if layout.kinds[each] in DURATIONS and names.fits(each.alias, f"(?:{names.SUM}).*"):
                del layout.kinds[each]
        if not layout.kinds:
            raise not_understood(table, numeric, labels)
    scraped = not table.format.names_its_fields and any(
        names.is_from_prometheus(each.alias) for each in layout.kinds
    )
    time_ends = marks is Moment.ENDED or scraped or TrafficKind.COUNTER in layout.kinds.values()
    layout.time_ends = time_ends if hints.time_ends is None else hints.time_ends
    return layout


def apply_means(
    table: Table, layout: Layout, numeric: list[Column], said: Kind | None, *, alone: bool
) -> None:
    """Applies a --means that names no column. Among several files, it is for those that need it."""
    kinds, requests = layout.kinds, TrafficKind.REQUESTS
    if requests in kinds.values() or (said is requests and (alone or layout.is_log or not kinds)):
        layout.kinds, layout.is_log = layout.without(TrafficKind), True
        layout.given.append((None, requests))
        return
    unclear = layout.is_log and not table.format.names_its_fields and is_by_interval(layout)
    if said and said is not requests:
        unknown = [each for each in numeric if each not in kinds]
        columns = [each for each in unknown if each.is_named("total")] or unknown or numeric
        # Only like things add up.
        alike = len({(each.unit, kinds.get(each)) for each in columns if each.filled}) == 1
        traffic = [each for each in kinds if role(kinds[each]) is role(said) is TrafficKind]
        is_needed = alone or unclear or not (kinds or layout.is_log)
        if columns := traffic or (columns if alike and is_needed else []):
            layout.kinds, layout.is_log = kinds | dict.fromkeys(columns, said), False
            layout.given.append((None, said))
    if unclear and layout.is_log and not ADDITIVE & set(kinds.values()):
        raise Refusal(
            f"{table.file}: the rows are evenly spaced in {layout.time.first}, so each may be one request or "
            "a whole interval. Give --means requests, or name the column of counts with --means COLUMN=count."
        )
    layout.is_log &= not unclear


def role(kind: Kind) -> object:
    """All kinds of traffic stand in for each other."""
    return TrafficKind if isinstance(kind, TrafficKind) else kind


def is_label(column: Column) -> bool:
    return column.is_named(names.LABELS) or names.words(column.alias)[-1:] == ["id"]


def is_wanted(column: Column, patterns: list[str]) -> bool:
    # A column that begins empty may have numbers later.
    has_numbers = column.is_numeric or not (column.filled or column.name.startswith("column "))
    return has_numbers and all(re.search(each, re.sub("[\"']", "", column.name), re.I) for each in patterns)


def recognised(table: Table, numeric: list[Column]) -> Kinds:
    """Picks by name one column of each kind, or several that differ only in their labels."""
    keys, found, rates = " ".join(names.key(each.name) for each in numeric), Kinds(), Kinds()
    # A format's own columns come first, and then the simplest name.
    for column in sorted(numeric, key=lambda each: (each.alias == each.name, len(each.name), each.name)):
        name, key = names.unlabelled(column.alias), names.key(column.alias)
        rate = names.rate_in(name) or names.rate_in(f"({column.unit})")
        kind = names.kind_of(names.bare(name) if names.rate_in(name) else name)
        # Beside another statistic, "latency_min" is a minimum.
        if key.endswith("min") and re.search(rf"{re.escape(key[:-3])}(?:max|avg|mean|median|p\d)", keys):
            continue
        if "/" in column.unit and not rate and isinstance(kind, TrafficKind):
            continue
        if rate and not isinstance(kind, TrafficKind):
            rates[column] = rate
        # A format's other durations may be in any unit, and need not be what their names suggest.
        elif kind and not (table.format.names_its_fields and kind in DURATIONS and not names.unit_s(name)):
            found[column] = rate or kind
    best: dict[object, str] = {}
    for each in sorted(found, key=lambda each: list(names.COLUMNS).index(found[each])):
        best.setdefault(role(found[each]), names.unlabelled(each.alias))
    kinds = {each: kind for each, kind in found.items() if names.unlabelled(each.alias) == best[role(kind)]}
    # Of columns known only by their unit, such as one for each model, the total counts, or else the parts.
    parts = [each for each in rates if not re.search(names.NOT_TRAFFIC, " ".join(names.words(each.alias)))]
    totals = [each for each in parts if names.fits(re.sub(r" ?[(\[].*", "", each.alias), names.TOTAL)]
    return kinds if TrafficKind in best else {each: rates[each] for each in totals or parts} | kinds


def is_regular(times: Floats, least_s: float = 0) -> bool:
    steps = np.diff(np.unique(times[~np.isnan(times)]))
    usual = np.quantile(steps, 0.5, method="lower") if len(steps) > 1 else 0
    return bool(usual > 0 and usual >= least_s and np.mean(abs(steps - usual) < 0.05 * usual) >= 0.7)


def is_by_interval(layout: Layout) -> bool:
    """Whether there are tokens for each label and round minute, hour or day, as in a usage report."""
    times, has_tokens = layout.time.sample, bool(TOKENS & set(layout.kinds.values()))
    if any(each.is_named("(?:request|req|trace)?id") for each in layout.labels) or (times % 60 > 0).any():
        return False
    rows = list(zip(times, *(each.cells for each in layout.labels), strict=False))
    return has_tokens and is_regular(times) and len(set(rows)) == len(rows)


def looks_like_log(table: Table, numeric: list[Column], layout: Layout) -> bool:
    found, irregular = set(layout.kinds.values()), not is_regular(layout.time.sample, least_s=5)
    # One request has a mean time between its tokens too.
    has_means = any(each.is_named(f".*(?:{names.MEAN}).*") for each in layout.without(Gauge.ITL))
    is_metrics = table.format.blank_is_zero or any(names.is_from_prometheus(each.alias) for each in numeric)
    if found & set(TrafficKind) or has_means or is_metrics:
        return False
    if found & TOKENS or not numeric or table.format.names_its_fields or layout.marks is Moment.ARRIVED:
        return True
    of_requests = any(each.is_named(names.REQUEST_FIELDS) for each in table.columns)
    if found & DURATIONS:
        return of_requests or (irregular and not found & ADDITIVE)
    return irregular and (not any(each.filled for each in numeric) or (of_requests and not found))


def not_understood(table: Table, numeric: list[Column], labels: list[Column]) -> Refusal:
    found = ", ".join(map(str, numeric[:5])) + (f" and {len(numeric) - 5} more" if numeric[5:] else "")
    choose = " With several, write --means COLUMN=KIND, or choose with --series." if numeric[1:] else ""
    if label := next((each for each in labels if len(set(each.filled)) > 1), None):
        choose += f" The rows for each {label} add up, unless --series {label.name}=VALUE chooses."
    return Refusal(
        f"{table.file} has {len(numeric)} series that cannot be recognized as traffic by name: {found}. Say "
        "what it holds with --means: rate (requests a second), per-minute, count (per interval), counter (a "
        f"running total), requests (one to a row), or a gauge such as ready or queue-time.{choose}"
    )
