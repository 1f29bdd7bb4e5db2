"""Reads the table of limits in docs/reference.md, and defines how to test a row."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

REFERENCE = Path(__file__).parents[3] / "docs/reference.md"
BYTES = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
SECONDS = {"ms": 0.001, "s": 1, "minute": 60, "minutes": 60, "hour": 3600, "hours": 3600}
SECONDS |= {"day": 86400, "days": 86400}


@dataclass(frozen=True)
class Trial:
    # Makes the input from a size, in bytes, seconds or the row's own unit.
    make: Callable
    # The part of the error message that names the limit.
    says: str
    # Too slow to try at the limit itself. Instead, `says` must contain the table's figure.
    costly: bool = False
    memory_mib: int = 128
    # The smallest amount by which the limit can be exceeded.
    step: int = 1


def rows():
    section = REFERENCE.read_text().partition("\n## Limits\n")[2].partition("\n## ")[0]
    cells = [map(str.strip, line.strip("|").split("|")) for line in section.splitlines() if line[:1] == "|"]
    return [(what, figure) for what, figure in cells[2:] if not what.startswith("**")]


def bounds(figure, step):
    """Each bound in the figure, with the size that is just past it."""
    found = re.fullmatch("from (.+) to (.+)|at least (.+)|(.+)", figure)
    if least := found[1] or found[3]:
        size, is_count = size_of(least)
        yield size, size - step if is_count else size * 0.99
    if most := found[2] or found[4]:
        size, _ = size_of(most)
        yield size, size + step


def size_of(text):
    number, _, unit = text.replace(",", "").partition(" ")
    size = (float if "." in number else int)(number) * (BYTES | SECONDS).get(unit, 1)
    return size, isinstance(size, int) and unit not in SECONDS


def size_in(words):
    return size_of(re.search(r"[\d,]+( \w+)?", words)[0])[0]
