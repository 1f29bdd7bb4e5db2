"""Parses the numbers that DuckDB does not: those with units, thousands separators or a decimal comma."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress

from fleetops.sizing.importers.names import UNIT_WORDS

MISSING = re.compile(r"|[-\u2013\u2014?]+|[+-]?inf(?:inity)?|nan?|n/a|null|none|undefined|no data|#\S+", re.I)
NUMBER = re.compile(
    r"(?P<digits>[-+]?[.,]?\d(?:[\d.,]|[ '\u2019](?=\d{3}))*(?:[eE][-+]?\d+)?) ?"
    r"(?P<times>(?:[kKMB]|Mil|Bil)\b)? ?(?P<unit>%|[^\W\d]{1,12}(?:/\w{1,7})?)?"
)
# A duration as 0:01:30, as Go's 1m30s, or as ISO 8601's PT1M30S.
IN_PARTS = re.compile(r"(?:PT)?(?=\d+:\d+:|[\d.]+[hms])(?:(\d+)[h:])?(?:(\d+)[m:])?(?:(\d+\.?\d*)s?)?", re.I)
MULTIPLES = {None: 1, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6, "B": 1e9, "Bil": 1e9}
# Both are by decimal mark.
WELL_FORMED, PROOFS = {}, {}
for mark, other in (".,", ",."):
    group = rf"[{other} '\u2019]"
    whole = rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:{group}\d{{2,3}})*{group}\d{{3}})"
    WELL_FORMED[mark] = re.compile(rf"{whole}(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    PROOFS[mark] = re.compile(
        rf"[{mark}](?:\d{{1,2}}(?![\d.,])|\d{{4}}|\d+[eE])|[{other}]\d{{3}}[{other}]\d"
        rf"|(?:\d{{4}}|(?<![\d.,])0|\d{group}\d{{3}})[{mark}]\d"
    )


def parts_of(cell: str) -> re.Match[str] | None:
    return NUMBER.fullmatch(unicodedata.normalize("NFKC", cell[:100]).strip().replace("\u2212", "-"))


def proven_mark(cells: Iterable[str]) -> str | None:
    text = "|".join(found[0] for cell in cells if ("." in cell or "," in cell) and (found := parts_of(cell)))
    return next((mark for mark, proof in PROOFS.items() if proof.search(text)), None)


def parse_number(cell: str, mark: str, scale: float | None, *, duration: bool) -> float:
    """Returns NaN for a missing value. `scale` applies to a cell with no unit; None means it needs one."""
    with suppress(ValueError):
        if scale and (mark == "." or "." not in cell):
            value = float(cell if mark == "." else cell.replace(",", "."))
            return value * scale if math.isfinite(value) else math.nan
    if MISSING.fullmatch(cell.strip()):
        return math.nan
    if duration and not parts_of(cell) and (found := IN_PARTS.fullmatch(cell.strip()[:100])):
        return sum(
            float(part or 0) * unit_s for part, unit_s in zip(found.groups(), (3600, 60, 1), strict=True)
        )
    if not (found := parts_of(cell)):
        raise ValueError("is not a number. Correct it, or leave it empty.")
    if not WELL_FORMED[mark].fullmatch(found["digits"]):
        raise ValueError(f"is not a number with {mark!r} as its decimal mark. Correct it, or give --decimal.")
    value = float(re.sub(rf"[^-+\deE{mark}]", "", found["digits"]).replace(",", "."))
    if duration and found["unit"]:
        scale = UNIT_WORDS.get(found["unit"].lower())
    if not scale and value not in (0, -1):
        raise ValueError("has no unit of time. Give --duration-unit [COLUMN=]UNIT, such as s or ms.")
    return value * MULTIPLES[found["times"]] * (0.01 if found["unit"] == "%" else scale or 1)
