"""Parses dates. Cells are grouped by digit pattern (0000-00-00 00:00), and each group is parsed at once."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fleetops.sizing.importers.rows import Rows
from fleetops.sizing.importers.zones import SHARED_ZONES, ZONES_H
from fleetops.sizing.traffic.trace import Floats

ZEROS = str.maketrans("123456789", "0" * 9)
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
OFFSET = r"(?: ?(?:utc|gmt)?(?P<sign>[-+])(?P<zone_h>00?):?(?P<zone_m>00)?)?"
CLOCK = re.compile(
    r"(?<!0)(?P<hour>00?)"
    r"(?::(?P<minute>00)(?::(?P<second>00)(?:[.,](?P<fraction>0+))?)?(?!0)|(?= ?[ap]\.?m\b))"
    rf"(?: ?(?P<half>[ap])\.?m\b\.?)?{OFFSET}"
)
COMPACT = re.compile(
    r"(?P<year>0000)(?P<month>00)(?P<day>00)(?:[-t_ ]?(?P<hour>00)(?P<minute>00)(?P<second>00)?)?(?P<utc>z)?"
)
FILLER = re.compile("t|at|of|st|nd|rd|th|(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*")
Ints = NDArray[np.int64]


@dataclass(frozen=True)
class DatePattern:
    digits: dict[str, tuple[int, int]]
    month: int | None = None
    # "a" or "p".
    half: str | None = None
    sign: str | None = None
    zone_h: int | None = None
    # Whether "day" and "month" could be the other way round.
    ambiguous: bool = False


@lru_cache(4096)
def pattern_of(text: str) -> DatePattern | None:
    text = text.translate(ZEROS).lower()
    found = COMPACT.fullmatch(text) or CLOCK.search(text)
    groups = found.groupdict() if found else {}
    digits = {name: found.span(name) for name, got in groups.items() if found and got and got[0] == "0"}
    if "year" in digits:
        return DatePattern(digits, zone_h=0 if groups["utc"] else None)
    rest = text.replace(found[0], " " * len(found[0]), 1) if found else text
    rest = re.sub(r"\(.*\)|\[[a-z_/]+\]", lambda aside: " " * len(aside[0]), rest)
    month = zone_h = None
    for word in re.findall(r"[^\W\d_]+", rest):
        if word in ZONES_H:
            zone_h = ZONES_H[word]
        elif word[:3] in MONTHS:
            month = MONTHS.index(word[:3]) + 1
        elif not (FILLER.fullmatch(word) or word in SHARED_ZONES):
            return None
    spans = [run.span() for run in re.finditer("0+", rest)]
    widths = [end - start for start, end in spans]
    order = ["day", "year"] if month else ["day", "month", "year"]
    if widths[:1] == [4]:
        order.reverse()
    if spans or month or not found:
        if len(spans) != len(order) or sorted(widths)[-2] > 2 or widths[order.index("year")] not in (2, 4):
            return None
        digits |= dict(zip(order, spans, strict=True))
    # Nobody puts the month first in a date with dots.
    ambiguous = len(spans) == 3 and order[0] == "day" and rest[spans[0][1]] != "."
    return DatePattern(digits, month, groups.get("half"), groups.get("sign"), zone_h, ambiguous)


def is_date(cell: str) -> bool:
    return len(cell) < 80 and pattern_of(cell.strip()) is not None


def by_pattern(rows: Rows, name: str) -> Iterator[tuple[NDArray[np.intp], DatePattern, dict[str, Ints]]]:
    """Yields each digit pattern, with the rows that have it and the numbers in its fields."""
    cells = rows.column(name)
    plain: Sequence[str] = list(map(str.strip, cells))
    text = "\n".join(plain)
    if not text.isascii() or text.count("\n") >= len(cells):
        plain = [" ".join(unicodedata.normalize("NFKC", cell).split()) for cell in cells]
        text = "\n".join(plain)
    patterns = text.translate(ZEROS).split("\n")
    numbered = {pattern: number for number, pattern in enumerate(dict.fromkeys(patterns))}
    numbers = np.fromiter(map(numbered.__getitem__, patterns), np.intp, len(patterns))
    letters = np.frombuffer(f"{text}\n".encode("ascii", "replace"), np.uint8)
    begins = np.concatenate([[0], np.flatnonzero(letters == ord("\n")) + 1])
    for spelling, number in numbered.items():
        which = np.flatnonzero(numbers == number)
        if len(spelling) >= 80 or not (pattern := pattern_of(spelling)):
            raise rows.refusal(name, cells[which[0]], "is not a time. Write it like 2024-05-14 09:30:00.")
        fields = {}
        for field, (start, end) in pattern.digits.items():
            places = np.arange(start, min(end, start + 9))
            digits = letters[begins[which, None] + places].astype(np.int64) - ord("0")
            fields[field] = (
                digits @ 10 ** np.arange(8 if field == "fraction" else len(places) - 1, -1, -1)[: len(places)]
            )
        yield which, pattern, fields


def proven_day_first(rows: Rows, name: str) -> bool | None:
    for _, pattern, fields in by_pattern(rows, name):
        if pattern.ambiguous and max(fields["day"].max(), fields["month"].max()) > 12:
            return bool(fields["day"].max() > 12)
    return None


def read_dates(
    rows: Rows, name: str, is_day_first: Callable[[Rows, str, str], bool]
) -> tuple[Floats, Floats]:
    """Returns local time in seconds since 1970, and the offset from UTC where the cell gives one."""
    shown, offsets = np.empty(len(rows)), np.full(len(rows), np.nan)
    for which, pattern, fields in by_pattern(rows, name):
        zero = np.zeros(len(which), np.int64)
        year, month, day = fields.get("year", zero + 1970), fields.get("month"), fields.get("day", zero + 1)
        month = zero + (pattern.month or 1) if month is None else month
        day_first = True
        if pattern.ambiguous and (differ := day != month).any():
            day_first = is_day_first(rows, name, rows.column(name)[which[differ.argmax()]])
        day, month = (day, month) if day_first else (month, day)
        hour, minute, second = (fields.get(part, zero) for part in ("hour", "minute", "second"))
        if pattern.half:
            hour = hour % 12 + 12 * (pattern.half == "p")
        start, end = pattern.digits.get("year", (0, 4))
        year = year + 2000 * (end - start == 2)
        months = (year - 1970) * 12 + month - 1
        first, following = (m.astype("M8[M]").astype("M8[D]").astype(np.int64) for m in (months, months + 1))
        wrong = (
            (month < 1) | (month > 12) | (day < 1) | (day > following - first) | (minute > 59) | (second > 60)
        )
        if (wrong := wrong | (hour > 24) | (year > 2200) | (year < 1900)).any():
            order = f" with the {'day' if day_first else 'month'} first" if pattern.ambiguous else ""
            cell = rows.column(name)[which[wrong.argmax()]]
            raise rows.refusal(name, cell, f"is not a real time{order}. Correct it, or remove the row.")
        whole = (first + day - 1) * 86400 + hour * 3600 + minute * 60 + second
        shown[which] = whole + fields.get("fraction", zero) / 1e9
        if pattern.sign:
            offset = fields["zone_h"] * 3600 + fields.get("zone_m", zero) * 60
            offsets[which] = offset if pattern.sign == "+" else -offset
        elif pattern.zone_h is not None:
            offsets[which] = pattern.zone_h * 3600
    return shown, offsets
