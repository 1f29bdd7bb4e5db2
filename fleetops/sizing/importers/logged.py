"""Reads each request's arrival time, size and duration from a log's rows."""

from dataclasses import replace

import numpy as np

from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import Hints
from fleetops.sizing.importers.layout import Layout, gauge_of
from fleetops.sizing.importers.numbers import is_numeric
from fleetops.sizing.importers.rows import Rows
from fleetops.sizing.importers.timestamps import TimeParser, holds_dates
from fleetops.sizing.importers.values import Values
from fleetops.sizing.traffic.trace import Floats, Gauge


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
