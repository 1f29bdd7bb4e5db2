"""A file as a table of text: its columns, a sample of their cells, and the SQL that reads them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.database import Database
from fleetops.sizing.importers.formats import Format, is_field
from fleetops.sizing.importers.hints import DURATIONS
from fleetops.sizing.importers.numbers import IN_PARTS, MISSING, parts_of

MAX_COLUMNS = 5000
SAMPLE_ROWS, SAMPLE_CELLS = 2000, 100_000


class BadCell(Exception):
    """Has the column, the cell, and what is wrong with it."""


@dataclass(eq=False)
class Column:
    name: str
    sql: str
    # The name by which it is understood. A known format replaces its own names with ones that say more.
    alias: str
    used_as: str = ""
    # The cells of the first rows, and those of them that have a value.
    cells: Sequence[str] = ()
    filled: Sequence[str] = ()
    is_numeric: bool = False

    def set_sample(self, cells: Sequence[str]) -> None:
        self.cells, self.filled = cells, [cell for cell in cells if not MISSING.fullmatch(cell)]
        # One mistyped cell is reported later, and hides no column. A duration may be written like a clock.
        is_duration = names.kind_of(self.alias) in DURATIONS
        self.is_numeric = self.mostly(parts_of) or (is_duration and self.mostly(IN_PARTS.fullmatch))

    @property
    def unit(self) -> str:
        return next((each["unit"] for each in map(parts_of, self.filled[:20]) if each and each["unit"]), "")

    def mostly(self, test: Callable[[str], object]) -> bool:
        return 2 * sum(bool(test(cell)) for cell in self.filled[:50]) >= len(self.filled[:50]) > 0

    def is_named(self, pattern: str) -> bool:
        """Tests the name's key and, for text, that of a dotted name's last part."""
        last = self.alias if self.is_numeric else self.alias.rpartition(".")[2]
        return names.fits(names.key(self.alias), pattern) or names.fits(names.key(last), pattern)

    def __str__(self) -> str:
        return f"{listed([self.name])} ({listed(list(dict.fromkeys(self.filled))[:3])})"


@dataclass
class Table:
    database: Database
    file: str
    format: Format
    names: list[str]
    # Returns SQL for a table with these columns, and with `stray`: why a line is not a row, if so.
    source: Callable[[Sequence[Column]], str]
    # Names the place of a row in the file.
    place: Callable[[int], str]
    # None unless it is CSV.
    separator: str | None = None
    notes: list[str] = field(default_factory=list)
    # By reason, the number of rows that were left out, and examples.
    left_out: dict[str, tuple[int, list[str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.names) > MAX_COLUMNS:
            raise Refusal(f"{self.file} has over the limit of {MAX_COLUMNS:,} columns or keys. Export fewer.")
        if max(map(len, self.names)) > names.LONGEST:
            raise Refusal(f"{self.file} has a column's name over the limit of {names.LONGEST:,} characters.")
        # DuckDB reserves buffers for every column, and touches little of them. JSON's are the largest.
        self.database.limit_memory(len(self.names) // 3 + (0 if self.separator else 250))
        self.columns = [Column(name, f"c{at}", name) for at, name in enumerate(self.names)]
        for alias, patterns in self.format.columns.items():
            for column in next(filter(None, map(self.matching, patterns.split())), []):
                column.alias = alias

    def matching(self, pattern: str) -> list[Column]:
        return [each for each in self.columns if is_field(each.name, pattern)]

    def named(self, wanted: str) -> list[Column]:
        """Returns the column that a flag names, or all that differ from it only in their labels."""
        key, columns = names.key(wanted), self.columns
        return (
            [each for each in columns if each.name == wanted]
            or [each for each in columns if key in (names.key(each.name), names.bare(each.name))]
            or [
                each
                for each in columns
                if self.format.names_its_fields and wanted in [each.alias, *each.name.split()]
            ]
        )

    def take_sample(self, condition: str) -> None:
        """Samples the first rows that meet the condition, or else any."""
        cells = f"[left(cell, 200) FOR cell IN [{', '.join(each.sql for each in self.columns)}]]"
        most = min(SAMPLE_ROWS, SAMPLE_CELLS // len(self.columns))
        query = f"SELECT {cells} FROM {self.source(self.columns)} WHERE"
        rows = self.database.rows(f"{query} {condition} LIMIT {most}")
        rows = rows or self.database.rows(f"{query} true LIMIT {most}")
        for at, column in enumerate(self.columns):
            column.set_sample([(row[at] or "").strip() for (row,) in rows])

    def refusal(self, column: Column, condition: str, problem: str) -> Refusal:
        """Names the first cell that meets a condition, which may be on its `line`."""
        rows = f"SELECT row_number() OVER () - 1 AS line, {column.sql} AS cell FROM {self.source([column])}"
        [(line, cell)] = self.database.rows(f"FROM ({rows}) WHERE {condition} LIMIT 1")
        where = f"{self.file}, {self.place(line)}"
        return Refusal(f"{where}: {listed([cell or ''])} in {listed([column.name])} {problem}")


def listed(texts: Sequence[str], most: int = 6) -> str:
    """Quotes names or cells. A long one keeps its end, where the labels that distinguish series are."""
    shown = (text if len(text) <= 70 else f"{text[:40]}...{text[-27:]}" for text in texts[:most])
    return ", ".join(map(repr, shown)) + (f" and {len(texts) - most} more" if len(texts) > most else "")
