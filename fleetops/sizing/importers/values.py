"""Converts a column's numbers to the units of a Trace."""

import numpy as np

from fleetops.sizing.importers import names
from fleetops.sizing.importers.hints import UNITS_S, Hints, Kind, TrafficKind
from fleetops.sizing.importers.layout import DURATIONS, TOKENS
from fleetops.sizing.importers.numbers import Numbers, unit_in
from fleetops.sizing.importers.rows import Rows, listed
from fleetops.sizing.traffic.trace import SHARES, Floats, Gauge

# A usual latency below the first can only be in seconds, and one above the second in milliseconds.
SURELY_S, SURELY_MS = 30, 600
LARGEST = 1e15


class Values:
    def __init__(self, hints: Hints) -> None:
        self.numbers = Numbers(hints.decimal)
        self.unit_s = UNITS_S[hints.duration_unit] if hints.duration_unit else None
        self.notes: list[str] = []

    def read(self, rows: Rows, kinds: dict[str, Kind], name: str) -> Floats:
        kind, unit_s = kinds[name], None
        if kind in DURATIONS:
            unit_s = stated_unit_s(rows, name) or self.unit_s or self.likely_unit_s(rows, kinds)
        elif kind is Gauge.COLD_START:
            unit_s = stated_unit_s(rows, name) or 1
        whole = kind in TOKENS or kind in (TrafficKind.COUNT, TrafficKind.COUNTER)
        values = self.numbers.read(rows, name, unit_s=unit_s, whole=whole)
        wrong = (values < 0) | (values > (1 if kind in SHARES else LARGEST))
        # Many logs write -1 for what they do not know.
        if isinstance(kind, Gauge):
            unknown = values == -(unit_s or 1)
            values[unknown], wrong[unknown] = np.nan, False
        if wrong.any():
            cell = rows.column(name)[int(wrong.argmax())]
            raise rows.refusal(
                name, cell, f"is out of range for a {kind} column. Correct it, or leave it empty."
            )
        return values

    def likely_unit_s(self, rows: Rows, kinds: dict[str, Kind]) -> float:
        bare = [name for name in kinds if kinds[name] in DURATIONS and not stated_unit_s(rows, name)]
        columns = {name: self.numbers.read(rows, name) for name in bare}
        medians = [(np.median(each[each > 0]), name) for name, each in columns.items() if (each > 0).any()]
        if not medians:
            return 1
        usual, name = max(medians)
        if SURELY_S <= usual < SURELY_MS or usual > 1000 * SURELY_MS:
            cell = rows.column(name)[int(np.nanargmin(abs(columns[name] - usual)))]
            raise rows.refusal(name, cell, "has no unit. Give --duration-unit, such as s or ms.")
        self.unit_s, unit = (1, "seconds") if usual < SURELY_S else (1e-3, "milliseconds")
        self.notes.append(f"{listed(bare)} was taken as {unit}; override with --duration-unit.")
        return self.unit_s


def stated_unit_s(rows: Rows, name: str) -> float | None:
    if names.is_from_prometheus(name) and "seconds" in name:
        return 1
    return names.unit_s(names.unlabelled(name)) or names.UNIT_WORDS.get(unit_in(rows.column(name)).casefold())
