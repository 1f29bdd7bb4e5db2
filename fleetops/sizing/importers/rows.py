"""The form that every format is read into: named columns of text, a few thousand rows at a time."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Self

from fleetops.errors import Refusal
from fleetops.sizing.importers.names import LONGEST

MAX_COLUMNS = 5000
MAX_CELLS = 20_000_000


@dataclass(frozen=True)
class Rows:
    file: str
    names: Sequence[str]
    # Called only for the columns that are needed.
    column: Callable[[str], Sequence[str]]
    lines: Sequence[int]
    # None for JSON.
    separator: str | None = None
    # What `lines` counts.
    place: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        return f"{self.file}, {self.place} {self.lines[row]}"

    def refusal(self, name: str, cell: str, problem: str) -> Refusal:
        where = self.where(self.column(name).index(cell))
        return Refusal(f"{where}: {short(cell.strip())!r} in {short(name)!r} {problem}")

    def only(self, kept: Sequence[bool]) -> Self:
        column = cache(lambda name: list(compress(self.column(name), kept)))
        return replace(self, column=column, lines=list(compress(self.lines, kept)))


def check_size(file: str, names: Collection[str], rows: int) -> None:
    """Refuses too many columns or cells. A missing cell takes no room in the file, but does in memory."""
    if len(names) > MAX_COLUMNS:
        raise Refusal(
            f"{file} has over the limit of {MAX_COLUMNS:,} columns, keys or series. "
            "Export fewer, or their sum."
        )
    if len(longest := max(names, key=len, default="")) > LONGEST:
        raise Refusal(f"{file} has a name over the limit of {LONGEST:,} characters: {short(longest)!r}.")
    if len(names) * rows > MAX_CELLS:
        raise Refusal(
            f"{file} has {len(names):,} columns, keys or series, and {rows:,} rows that mostly lack them. "
            f"That is over the limit of {MAX_CELLS:,} cells. Export fewer, or their sum."
        )


def short(text: str) -> str:
    """Shortens a name, and keeps its end, where the labels that distinguish series are."""
    text = text if len(text) <= 70 else f"{text[:40]}...{text[-27:]}"
    return "".join(letter if letter.isprintable() else " " for letter in text)


def listed(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(short(name)) for name in names[:most]) + more
