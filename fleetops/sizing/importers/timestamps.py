"""Finds the time columns, and parses each row's time."""

import re
from collections.abc import Callable, Iterable

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.importers import dates, names
from fleetops.sizing.importers.hints import UNITS_S, Hints
from fleetops.sizing.importers.numbers import MISSING, Numbers, filled, is_numeric, parts_of, unit_in
from fleetops.sizing.importers.rows import Rows, listed
from fleetops.sizing.importers.zones import LocalTime, zone_in, zone_named
from fleetops.sizing.traffic.trace import Floats

# From 1990 to 2100, as Unix time and as a spreadsheet's days.
UNIX_S = 6.3e8, 4.1e9
SERIAL_DAYS = 32874, 73051
SERIAL_OF_1970 = 25569
# Beyond this, a float cannot tell one second from the next.
LATEST_S = 2**53
SUMMARY = re.compile(
    r"\W*(?:grand |sub)?(?:totals?|sum|summe|gesamt|average|avg|mean|min|max|count)\b|\s*(?:#|//|```)", re.I
)
SPLITS = [("date", "time"), ("day", "time"), ("date", "hour"), ("day", "hour"), ("hour", "minute")]
UNIT_NAMES = {1e-9: "nanoseconds", 1e-6: "microseconds", 1e-3: "milliseconds", 1: "seconds"}
UNIT_NAMES |= {60: "minutes", 3600: "hours", 86400: "days"}


def column_named(rows: Rows, wanted: str) -> str | None:
    for spelled in (str, names.key, lambda name: names.key(re.sub(r" [(\[].*|\{.*", "", name))):
        for name in rows.names:
            if spelled(name) in (wanted, names.key(wanted)):
                return name
    return None


def holds_dates(rows: Rows, name: str) -> bool:
    sample = filled(rows.column(name), 20)
    # Bare digits are a date only where they look like 20240514.
    dated = [
        cell
        for cell in sample
        if dates.is_date(cell) and (not cell.isdigit() or re.match("20[1-4].[01]", cell))
    ]
    return 2 * len(dated) >= len(sample) > 0 and (not sample[0].isdigit() or len(dated) == len(sample))


def time_columns(rows: Rows, hints: Hints) -> list[str]:
    """Returns the time column, or several that add up: a date and a time, or a day and an hour."""
    ranked = sorted(
        (rank, not holds_dates(rows, name), name)
        for name in rows.names
        if (rank := names.time_rank(name)) is not None
        and (holds_dates(rows, name) or is_numeric(rows.column(name)))
    )
    found = [name for *_, name in ranked] or [name for name in rows.names if holds_dates(rows, name)]
    if hints.time_column:
        found = [named] if (named := column_named(rows, hints.time_column)) else []
    elif not found and rows.names[0] == "column 1":
        found = ["column 1"]
    elif not found:
        # The name suggests times but the format is unknown. Parsing will report the line.
        found = [name for name in rows.names if names.time_rank(name) is not None][:1]
    if not found:
        if rows.names == [""]:
            raise Refusal(
                f"{rows.file} is JSON of an unknown form. Give one object for each request or time."
            )
        wanted = f"column {hints.time_column!r}" if hints.time_column else "column of times"
        raise Refusal(
            f"{rows.file} has no {wanted} among {listed(rows.names, 12)}. Name one with --time-column."
        )
    plain = {re.sub("utc|local", "", names.key(name)): name for name in found}
    for split in SPLITS:
        parts = [plain[part] for part in split if part in plain]
        if len(parts) == 2 and found[0] in parts and is_part(rows, parts[0], parts[1]):
            minute = [plain["minute"]] if split[1] == "hour" and "minute" in plain else []
            return parts + [name for name in minute if is_part(rows, parts[1], name)]
    whole = [name for name in found if name in plain.values() and has_clock_and_date(rows, name)]
    return whole[:1] if whole and names.key(found[0]) in ("date", "day", "hour") else found[:1]


def has_clock_and_date(rows: Rows, name: str) -> bool:
    patterns = map(dates.pattern_of, filled(rows.column(name), 20))
    return any(pattern and {"year", "hour"} <= pattern.digits.keys() for pattern in patterns)


def is_part(rows: Rows, larger: str, smaller: str) -> bool:
    if has_clock_and_date(rows, larger) or has_clock_and_date(rows, smaller):
        return False
    most = {"hour": 24, "minute": 59}.get(names.key(smaller), -1)
    numbers = [float(found[0]) for cell in filled(rows.column(smaller)) if (found := re.match(r"\d+", cell))]
    return holds_dates(rows, smaller) or max(numbers, default=0) <= most


class TimeParser:
    """Infers the format of a file's times from its first rows. `reread` reads the file from the start."""

    def __init__(
        self, rows: Rows, columns: list[str], hints: Hints, reread: Callable[[], Iterable[Rows]]
    ) -> None:
        self.columns, self.reread, self.day_first = columns, reread, hints.day_first
        self.numbers = Numbers(hints.decimal)
        self.stated_zone = zone_in(" ".join(columns))
        self.local = LocalTime(self.stated_zone or zone_named(hints.time_zone))
        self.dated = self.serial = self.zone_assumed = False
        self.timeless: list[str] = []
        self.timeless_count = 0
        self.note = ""
        # Of the columns that hold numbers.
        self.units_s = {
            name: names.unit_s(name) or 1
            for name in columns
            if not holds_dates(rows, name) and is_numeric(rows.column(name))
        }
        rows = self.timed(rows, counted=False)
        if columns[0] in self.units_s and len(rows):
            self.units_s[columns[0]] = self.unit_s(rows, columns[0], hints)
        else:
            patterns = map(dates.pattern_of, filled(rows.column(columns[0]), 20))
            self.dated = any(pattern and "year" in pattern.digits for pattern in patterns)
            if not self.dated:
                self.note = "Its times have no dates, and were taken as those of one day."

    def unit_s(self, rows: Rows, name: str, hints: Hints) -> float:
        given = UNITS_S[hints.time_unit] if hints.time_unit else None
        if in_cells := names.UNIT_WORDS.get(unit_in(rows.column(name))):
            return in_cells
        named = names.unit_s(name)
        values = self.numbers.read(rows, name)
        if np.isnan(values).all():
            return 1
        usual = np.nanmedian(values)
        # A column named "minute" may well hold Unix time.
        for unit_s in [given] if given else [named] if named and named <= 1 else [1, 1e-3, 1e-6, 1e-9]:
            if UNIX_S[0] < usual * unit_s < UNIX_S[1]:
                self.dated = True
                return unit_s
        days = SERIAL_DAYS[0] < np.nanmin(values) and np.nanmax(values) < min(SERIAL_DAYS[1], usual + 400)
        if days and (given == 86400 or not (given or (named and named <= 1))):
            self.dated = self.serial = True
            self.note = "Its times were taken as a spreadsheet's dates; override with --time-unit."
            return 86400
        if known := given or named:
            return known
        # Mooncake's format, which several load generators have taken up.
        is_mooncake = {"timestamp", "inputlength", "outputlength"} <= set(map(names.key, rows.names))
        unit_s = 1e-3 if is_mooncake else 1
        self.note = f"Its times were taken as {UNIT_NAMES[unit_s]}; override with --time-unit."
        return unit_s

    def timed(self, rows: Rows, *, counted: bool = True) -> Rows:
        """Drops empty rows, totals, comments and repeated headers."""
        rows, name = self.without_subtotals(rows), self.columns[0]
        cells = rows.column(name)
        if not re.search(r"\n(?! ?\d)", "\n" + "\n".join(cells)):
            return rows
        kept = [cell.lstrip()[:1].isdigit() or dates.is_date(cell) for cell in cells]
        for row in (row for row, keep in enumerate(kept) if not keep):
            cell = cells[row].strip()
            others = [
                other for each in rows.names if each != name and (other := rows.column(each)[row].strip())
            ]
            if not others or names.key(name).startswith(names.key(cell) or "?"):
                continue
            if SUMMARY.match(cell) or (not cell and any(map(SUMMARY.match, others))):
                continue
            # Words alone are a footer. Anything else is kept, so that reading it reports the line.
            if not MISSING.fullmatch(cell) and (re.search(r"\d", cell) or any(map(parts_of, others))):
                kept[row] = True
            elif counted:
                self.timeless = self.timeless or [f"{rows.place} {rows.lines[row]}"]
                self.timeless_count += 1
        return rows.only(kept)

    def without_subtotals(self, rows: Rows) -> Rows:
        """Drops rows like "2024-05-14 Total", or with "Total" in place of the hour."""
        for name in self.columns:
            text = "\n".join(rows.column(name)).lower()
            if any(word in text for word in ("total", "all", "sum", "gesamt")):
                rows = rows.only([not names.TOTAL.fullmatch(cell) for cell in rows.column(name)])
        return rows

    def read(self, rows: Rows) -> Floats:
        shown, offsets = np.zeros(len(rows)), np.full(len(rows), np.nan)
        for name in self.columns:
            if name in self.units_s:
                part = self.numbers.read(rows, name, unit_s=self.units_s[name])
                if (wrong := ~(abs(part) < LATEST_S)).any():
                    cell = rows.column(name)[int(wrong.argmax())]
                    raise rows.refusal(name, cell, "is not a time. Correct it, or check --time-unit.")
            else:
                part, written = dates.read_dates(rows, name, self.is_day_first)
                offsets = np.fmax(offsets, written)
            shown += part
        if self.serial:
            # Spreadsheets save too few digits to come back to the very second.
            shown -= SERIAL_OF_1970 * 86400
            shown = np.where(
                abs(shown - np.round(shown / 60) * 60) < 0.5, np.round(shown / 60) * 60, shown.round(3)
            )
        elif not self.dated or self.columns[0] in self.units_s:
            return shown.round(6)
        times: Floats = shown - offsets
        if (local := np.isnan(offsets)).any():
            self.zone_assumed = True
            times[local] = self.local.unix(shown[local])
        return times.round(6)

    def is_day_first(self, rows: Rows, name: str, cell: str) -> bool:
        if self.day_first is None:
            timed = filter(len, (self.timed(more, counted=False) for more in self.reread()))
            proofs = (dates.proven_day_first(more, name) for more in timed)
            self.day_first = next((proof for proof in proofs if proof is not None), None)
        if self.day_first is None:
            raise rows.refusal(
                name, cell, "may have its day or its month first. Give --day-first or --month-first."
            )
        return self.day_first

    def notes(self) -> list[str]:
        sentences = [self.note] if self.note else []
        if self.zone_assumed and not self.stated_zone:
            sentences.append(f"Its times name no zone, and were taken as {self.local.zone}.")
        if self.timeless:
            sentences.append(
                f"Rows with no time were left out: {self.timeless_count:,}, from {self.timeless[0]}."
            )
        return sentences
