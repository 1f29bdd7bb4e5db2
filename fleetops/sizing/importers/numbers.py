"""Parses numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from fleetops.sizing.importers.names import UNIT_WORDS
from fleetops.sizing.importers.rows import Rows
from fleetops.sizing.traffic.trace import Floats

MISSING = re.compile(
    r"|-+|[\u2013\u2014?]|[+-]?inf(?:inity)?|nan?|n/a|null|none|undefined|no data|#\S+", re.I
)
NUMBER = re.compile(
    r"(?P<digits>[-+]?[.,]?\d(?:[\d.,]|[ '\u2019](?=\d{3}))*(?:[eE][-+]?\d+)?) ?"
    r"(?P<times>(?:[kKM]|Mil)\b)? ?(?P<unit>%|[^\W\d]{1,12}(?:/\w{1,7})?)?"
)
MULTIPLES = {None: 1, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6}
# By decimal mark.
WELL_FORMED = {
    mark: re.compile(
        rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{2,3}})*[{other} '\u2019]\d{{3}})"
        rf"(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
PROOFS = {
    mark: re.compile(
        rf"[{mark}](?:\d{{1,2}}(?![\d.,])|\d{{4}}|\d+[eE])|(?:\d{{4}}|(?<![\d.,])0|\d[{other}\s']\d{{3}})[{mark}]\d"
        rf"|[{other}]\d{{3}}[{other}]\d"
    )
    for mark, other in (".,", ",.")
}


def parts_of(cell: str) -> re.Match[str] | None:
    return NUMBER.fullmatch(unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-"))


def filled(cells: Iterable[str], most: int = 200) -> list[str]:
    """Returns the first `most` cells that have a value."""
    found: list[str] = []
    for cell in cells:
        if cell and not MISSING.fullmatch(cell.strip()):
            found.append(cell.strip())
            if len(found) == most:
                break
    return found


def is_numeric(cells: Sequence[str]) -> bool:
    """Whether most cells are numbers. One mistyped cell is then reported, and does not hide its column."""
    sample = filled(cells)
    return 2 * sum(bool(parts_of(cell)) for cell in sample) >= len(sample) > 0


def unit_in(cells: Sequence[str]) -> str:
    return next(
        (found["unit"] for cell in filled(cells, 20) if (found := parts_of(cell)) and found["unit"]), ""
    )


def proven_mark(text: str) -> str | None:
    if "." not in text and "," not in text:
        return None
    return next((mark for mark, proof in PROOFS.items() if proof.search(text)), None)


def clamped(values: Floats) -> Floats:
    """Clamps huge values, so that sums cannot overflow but validation still refuses them."""
    return np.where(np.isfinite(values), values.clip(-1e30, 1e30), np.nan)


class Numbers:
    """Parses one file's numbers, and remembers each column's decimal mark."""

    def __init__(self, decimal: str | None) -> None:
        self.decimal = decimal
        self.marks: dict[str, str] = {}

    def read(self, rows: Rows, name: str, *, unit_s: float | None = None, whole: bool = False) -> Floats:
        """Returns a column's numbers, with NaN for missing ones. `unit_s` applies to bare durations."""
        cells = rows.column(name)
        text = "|".join(cells)
        mark = self.mark(rows, name, text, whole)
        if mark == "." or "." not in text:
            plain = text.replace(",", ".").split("|") if mark == "," else cells
            with suppress(ValueError):
                plain = plain if all(plain) else [cell or "nan" for cell in plain]
                values = np.fromiter(map(float, plain), float, len(plain))
                if len(values) == len(cells):
                    return clamped(values) * (unit_s or 1)
        known = {cell: number(rows, name, cell, mark, unit_s) for cell in dict.fromkeys(cells)}
        return clamped(np.array([known[cell] for cell in cells], float))

    def mark(self, rows: Rows, name: str, text: str, whole: bool) -> str:
        if known := self.decimal or self.marks.get(name):
            return known
        if rows.separator is None or ("." not in text and "," not in text):
            return "."
        self.marks[name] = proven_mark(text) or self.likely_mark(
            rows, name, "." if "." in text else ",", whole
        )
        return self.marks[name]

    def likely_mark(self, rows: Rows, name: str, seen: str, whole: bool) -> str:
        """Guesses the decimal mark of a column in which every mark could also group thousands."""
        for other in rows.names:
            cells = rows.column(other)
            if is_numeric(cells) and (mark := proven_mark("|".join(filter(parts_of, cells[:1000])))):
                return mark
        marked = [cell for cell in rows.column(name) if seen in cell and parts_of(cell)]
        if not marked or (rows.separator == "," and (seen == ",") == whole):
            return "."
        # Beside 987, a count of 1.234 is not a fraction.
        if whole and any(cell.strip().isdigit() and len(cell.strip()) == 3 for cell in rows.column(name)):
            return "," if seen == "." else "."
        raise rows.refusal(
            name,
            marked[0],
            "may have decimals or thousands. Name the decimal mark: --decimal point or --decimal comma.",
        )


def number(rows: Rows, name: str, cell: str, mark: str, unit_s: float | None) -> float:
    if MISSING.fullmatch(cell.strip()):
        return np.nan
    if not (found := parts_of(cell)):
        raise rows.refusal(name, cell, "is not a number. Correct it, or leave it empty.")
    if not WELL_FORMED[mark].fullmatch(found["digits"]):
        raise rows.refusal(
            name, cell, f"is not a number with {mark!r} as its decimal mark. Correct it, or give --decimal."
        )
    value = float(re.sub(rf"[^-+\deE{mark}]", "", found["digits"]).replace(",", "."))
    unit = (found["unit"] or "").casefold()
    scale = UNIT_WORDS.get(unit, unit_s) if unit_s else 0.01 if unit == "%" else 1
    return value * MULTIPLES[found["times"]] * scale
