"""Converts a column's cells to the units of a Trace, and asks for a unit or a decimal mark."""

import math
import re
from collections.abc import Sequence

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import DURATIONS, TOKENS, UNITS_S, Detail, Hints, Kind, TrafficKind
from fleetops.sizing.importers.numbers import parse_number, parts_of, proven_mark
from fleetops.sizing.importers.table import BadCell, Column, Table
from fleetops.sizing.traffic.trace import SHARES, Gauge

WHOLE = (*TOKENS, TrafficKind.COUNT, TrafficKind.COUNTER, Detail.CACHED, Detail.CACHE_WRITTEN)


def duration_unit_s(table: Table, column: Column, hints: Hints) -> float | None:
    """Returns the unit of a duration's bare numbers, from a flag or from its name."""
    flags = {name: UNITS_S[unit] for name, unit in hints.duration_units}
    own = next((unit for name, unit in flags.items() if name and column in table.named(name)), None)
    name = names.unlabelled(column.alias)
    # In "wait_min", that may be minutes or a minimum.
    stated = None if names.fits(name, ".*min") else 1 if "_seconds" in name else names.unit_s(name)
    return own or stated or flags.get(None)


def values_of(table: Table, kinds: dict[Column, Kind], hints: Hints) -> list["Values"]:
    # The columns that are read are better proof than the others, such as one of times.
    marks = (proven_mark(each.filled[:200]) for each in [*kinds, *table.columns] if each.is_numeric)
    mark = next(filter(None, marks), None)
    found = [Values(table, column, kind, hints, mark) for column, kind in kinds.items()]
    if unitless := [str(each.column) for each in found if each.lacks_unit()]:
        raise Refusal(
            f"{table.file} has durations with no unit: {', '.join(unitless[:5])}. Give --duration-unit, such "
            "as s or ms, or --duration-unit COLUMN=UNIT for each. --means COLUMN=ignore leaves one out."
        )
    return found


class Values:
    def __init__(self, table: Table, column: Column, kind: Kind, hints: Hints, file_mark: str | None) -> None:
        self.column, self.parts, self.kind, self.separator = column, [column], kind, table.separator
        self.most = 1 if kind in SHARES else 1e15
        self.scale: float | None = 0.01 if kind in SHARES and column.is_named(".*(?:pct|percent)") else 1
        self.duration = kind in (*DURATIONS, Gauge.COLD_START)
        if self.duration:
            self.scale = duration_unit_s(table, column, hints) or (None if kind in DURATIONS else 1)
            column.used_as += "".join(f" ({unit})" for unit in UNITS_S if UNITS_S[unit] == self.scale)
        self.mark = hints.decimal or (proven_mark(column.filled) or file_mark if table.separator else ".")

    def lacks_unit(self) -> bool:
        bare = (each[0] for each in map(parts_of, self.column.filled) if each and not each["unit"])
        return not self.scale and any(each.strip("0.,") not in ("", "-1") for each in bare)

    def direct_sql(self) -> str:
        """Returns SQL for the numbers that DuckDB reads without `parse`."""
        usual = "." if self.separator == "," and "." not in "".join(self.column.filled) else None
        cell = self.column.sql if (self.mark or usual) == "." else f"replace({self.column.sql}, '.', 'x')"
        return f"try_cast({cell} AS DOUBLE) * {self.scale:e}" if self.scale else "NULL::DOUBLE"

    def parse(self, cells: Sequence[str]) -> float:
        try:
            if not self.mark and (seen := re.search("[.,]", cells[0])) and parts_of(cells[0]):
                self.mark = proven_mark(cells) or self.likely_mark(seen[0])
            value = parse_number(cells[0], self.mark or ".", self.scale, duration=self.duration)
        except ValueError as error:
            raise BadCell(self.column, cells[0], str(error)) from None
        # Many logs write -1 for what they do not know.
        if value == -(self.scale or 1) and not isinstance(self.kind, TrafficKind):
            return math.nan
        if value < 0 or value > self.most:
            raise BadCell(self.column, cells[0], f"is out of range for {self.kind}. Correct or remove it.")
        return value

    def likely_mark(self, seen: str) -> str:
        """Returns the decimal mark of a column in which every mark could also group thousands."""
        if self.separator == "," and (seen == ",") == (self.kind in WHOLE):
            return "."
        # Beside 987, a count of 1.234 is not a fraction.
        if self.kind in WHOLE and any(re.fullmatch(r"\d{3}", cell) for cell in self.column.filled):
            return "." if seen == "," else ","
        raise ValueError("may have decimals or thousands. Give --decimal point or --decimal comma.")
