"""A work's results, and their Markdown."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

Cell = str | int | float | None
Row = dict[str, Cell]


@dataclass(frozen=True)
class Target:
    what: str
    wanted: str
    measured: float | None
    # None where there is nothing to judge by, as when a contestant was left out.
    met: bool | None


@dataclass(frozen=True)
class Table:
    method: str
    rows: list[Row]
    targets: list[Target]
    notes: list[str] = field(default_factory=list)
    # For the JSON alone: what the medians were taken of.
    rounds: list[Row] = field(default_factory=list)

    def markdown(self) -> str:
        verdicts = {True: "met", False: "**missed**", None: "not measured"}
        targets: list[Row] = [
            {"target": t.what, "wanted": t.wanted, "measured": t.measured, "": verdicts[t.met]}
            for t in self.targets
        ]
        return "\n\n".join([self.method, *map(_grid, filter(None, (self.rows, targets))), *self.notes])


def at_least(what: str, measured: float | None, bound: float) -> Target:
    return Target(what, f"at least {bound:g}", measured, None if measured is None else measured >= bound)


def at_most(what: str, measured: float | None, bound: float) -> Target:
    return Target(what, f"at most {bound:g}", measured, None if measured is None else measured <= bound)


def within(what: str, ours: float | None, truth: float | None, share: float) -> Target:
    measured = ratio(ours, truth)
    wanted = f"{1 - share:g} to {1 + share:g}"
    return Target(what, wanted, measured, None if measured is None else abs(measured - 1) <= share)


def ratio(ours: float | None, theirs: float | None) -> float | None:
    return ours / theirs if ours is not None and theirs else None


def percentile(values: Iterable[float], percent: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(len(ordered) * percent / 100) - 1]


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _grid(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([_shown(row.get(c)) for c in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _shown(cell: Cell) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, str):
        return cell
    return f"{cell:,.0f}" if isinstance(cell, int) or abs(cell) >= 100 else f"{cell:.3g}"
