"""What every format is turned into: named columns of text, a few thousand rows at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Self

from fleetops.errors import Refusal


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


def short(text: str) -> str:
    """Keeps the end, where the labels that tell series apart are."""
    text = text if len(text) <= 70 else f"{text[:40]}...{text[-27:]}"
    return "".join(letter if letter.isprintable() else " " for letter in text)


def listed(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(short(name)) for name in names[:most]) + more
