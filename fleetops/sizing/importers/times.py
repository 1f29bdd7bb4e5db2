"""Parses a column of times: dates in any zone, Unix time, a spreadsheet's dates, or time from a start."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.importers import dates, names
from fleetops.sizing.importers.database import literal
from fleetops.sizing.importers.hints import UNITS_S, Hints
from fleetops.sizing.importers.numbers import parse_number, proven_mark
from fleetops.sizing.importers.table import BadCell, Column, Table

# Unix time from 1990 to 2100, and a spreadsheet's day numbers from 2010 to 2040.
UNIX_S, SERIAL_DAYS, SERIAL_OF_1970 = (6.3e8, 4.1e9), (40179, 51136), 25569
ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d+)?(Z|[-+]\d\d(?::?\d\d)?)?")
ACCESS_LOG = "%d/%b/%Y:%H:%M:%S %z"
# Words alone, comments, a database client's last line, and totals.
NO_TIME = r"\D*|\W*(?:#|//|\d+ rows?\b).*|.*\b(?:(?:sub)?totals?|all|sum|summe|gesamt\w*|average|mean)\b.*"


class Times:
    """Its parts add up: a date and a time, or a day and an hour. Most have only one."""

    most = 2.0**53

    def __init__(self, parts: list[Column], hints: Hints) -> None:
        self.parts, self.first, self.day_first = parts, parts[0], hints.day_first
        self.written = [part.mostly(dates.parse_date) or not part.is_numeric for part in parts]
        has_commas = "," in "".join(self.first.filled)
        self.mark = hints.decimal or proven_mark(self.first.filled) or ("," if has_commas else ".")
        self.stated_zone = dates.zone_in(" ".join(part.alias for part in parts))
        self.zone = self.stated_zone or dates.zone_named(hints.time_zone)
        self.offset_s = cache(self._offset_s)
        # The Unix times that a clock showed twice, by quarter of an hour, and how far it went back.
        self.repeated: dict[float, float] = {}
        self.dated = self.serial = self.zone_assumed = False
        self.units_s = [None, *(names.unit_s(part.alias) for part in parts[1:])]
        self.units_s[0] = self.infer_unit_s(UNITS_S.get(hints.time_unit or ""))
        rows = zip(*(part.cells[:200] for part in parts), strict=True)
        self.sample = np.array([self.parse_or_nan(row) for row in rows])

    def infer_unit_s(self, given_s: float | None) -> float | None:
        values = [value for cell in self.first.filled[:200] if (value := self.parse_or_nan([cell])) >= 0]
        usual, unit_s = np.median(values or [0]), given_s or names.unit_s(self.first.alias)
        if self.written[0] or self.first.unit:
            self.dated = bool(usual > (86400 if self.written[0] else UNIX_S[0]))
            return unit_s or 1
        # A column named "minute" or "day" may well hold Unix time, or a spreadsheet's dates.
        exact_s = unit_s if given_s or (unit_s or 60) <= 1 else None
        for each in [exact_s] if exact_s else [1, 1e-3, 1e-6, 1e-9]:
            if UNIX_S[0] < usual * each < UNIX_S[1]:
                self.dated = True
                return each
        if exact_s in (None, 86400) and SERIAL_DAYS[0] < usual < SERIAL_DAYS[1] and np.ptp(values) < 400:
            self.dated = self.serial = True
        return 86400 if self.serial else unit_s

    def settle(self, table: Table) -> None:
        """Asks for the unit, or for the order of day and month, unless the whole file shows it."""
        column, pattern = self.first, dates.DAY_AND_MONTH
        if not self.units_s[0]:
            raise Refusal(f"{table.file}: the times in {column} have no unit. Give --time-unit.")
        separators = {each[2] for each in map(pattern.search, column.filled) if each}
        if self.day_first is not None or not separators - {"."}:
            return
        days = f"SELECT DISTINCT regexp_extract({column.sql}, '{pattern.pattern}') AS day"
        rows = table.database.rows(f"{days} FROM {table.source([column])} WHERE day != '' LIMIT 9999")
        found = filter(None, (pattern.search(day) for (day,) in sorted(rows)))
        pairs = {each[0]: (int(each[1]), int(each[3])) for each in found if int(each[1]) != int(each[3])}
        self.day_first = next((pair[0] > 12 for pair in pairs.values() if max(pair) > 12), None)
        if self.day_first is None and pairs:
            problem = "may have its day or its month first. Give --day-first or --month-first."
            raise table.refusal(column, f"contains(cell, {literal(min(pairs))})", problem)

    def direct_sql(self) -> str:
        """Returns SQL for the times that DuckDB reads without `parse`, which is many times as fast."""
        cell, zones = (
            self.first.sql,
            [each[1] for each in map(ISO.fullmatch, self.first.filled[:200]) if each],
        )
        if self.written == [False] and self.mark == "." and not self.serial:
            return f"try_cast({cell} AS DOUBLE) * {self.units_s[0]:e}"
        if self.written != [True] or not self.dated or np.isnan(self.sample).all():
            return "NULL::DOUBLE"
        if zones and (all(zones) or str(self.zone) == "UTC"):
            return f"epoch_us(try_cast({cell} AS TIMESTAMPTZ)) / 1e6"
        days = [
            "%Y-%m-%d ",
            "%Y-%m-%dT",
            "%Y/%m/%d ",
            "%d.%m.%Y ",
            "%d/%m/%Y " if self.day_first else "%m/%d/%Y ",
        ]
        formats = [f"{day}%H:%M:%S{fraction}" for day in days for fraction in ("", ".%f")] + [ACCESS_LOG]
        format = next((each for each in formats if dates.has_format(self.first.filled[0], each)), ACCESS_LOG)
        shown = f"epoch_us(try_strptime({cell}, '{format}')) / 1e6"
        # One offset holds until shortly before the clocks change.
        first = np.nanmin(self.sample).clip(0, 7e9) // 900 * 900
        offsets_s = [self.offset_s(first + 86400 * day) for day in range(-1, 400)]
        last = first + 86400 * (
            next((n for n, each in enumerate(offsets_s) if each != offsets_s[0]), 400) - 3
        )
        local = f"[if(s BETWEEN {first - 50000} AND {last}, s - {offsets_s[0]}, NULL) FOR s IN [{shown}]][1]"
        return shown if format == ACCESS_LOG else local

    def parse(self, cells: Sequence[str]) -> float:
        """Returns Unix time, or seconds if there are no dates. It is NaN for a row that has no time."""
        shown, offset_s = 0.0, None
        for cell, part, written, unit_s in zip(cells, self.parts, self.written, self.units_s, strict=False):
            value = math.nan
            if not written:
                with suppress(ValueError):
                    value = parse_number(cell, self.mark, unit_s or 1, duration=True)
            elif date := dates.parse_date(cell.strip(), self.day_first):
                value, offset_s = date
            if not (abs(value) < 2**63 or names.fits(cell[:200], NO_TIME) or cell.strip() == part.name):
                order = {True: " with the day first", False: " with the month first", None: ""}[
                    self.day_first
                ]
                raise BadCell(part, cell, f"is not a real time{order}. Write it like 2024-05-14 09:30:00.")
            shown += value
        if self.serial:
            # Spreadsheets save too few digits to come back to the very second.
            shown -= SERIAL_OF_1970 * 86400
            shown = round(shown / 60, 0) * 60 if (shown + 0.5) % 60 < 1 else round(shown, 3)
        if offset_s is None and self.dated and (self.serial or self.written[0]) and 0 <= shown < 7e9:
            # Clocks change only on a quarter of an hour.
            offset_s, self.zone_assumed = self.offset_s(shown // 900 * 900), not self.stated_zone
        return shown - (offset_s or 0)

    def parse_or_nan(self, cells: Sequence[str]) -> float:
        with suppress(BadCell):
            return self.parse(cells)
        return math.nan

    def _offset_s(self, shown: float) -> float:
        local = datetime.fromtimestamp(shown, UTC).replace(tzinfo=self.zone)
        if (shift_s := local.replace(fold=1).timestamp() - local.timestamp()) > 0:
            self.repeated[local.timestamp()] = shift_s
        return shown - local.timestamp()
