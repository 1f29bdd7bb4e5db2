"""Reads a written date with dateutil, and the time zone that it or its heading names."""

import re
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from dateutil import parser

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.importers.numbers import NUMBER

ZONES_H = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2}
ZONES_H |= {"eest": 3, "msk": 3, "sgt": 8, "hkt": 8, "jst": 9, "kst": 9, "aest": 10, "aedt": 11, "nzst": 12}
ZONES_H |= {"nzdt": 13, "brt": -3, "est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6}
ZONES_H |= {"pst": -8, "pdt": -7}
DAY_AND_MONTH = re.compile(r"(?:^|[^\d/.:-])(\d\d?)([-/. ]) ?(\d\d?)[-/. ] ?(\d{4}|\d\d)(?:$|\D)")
COMPACT = re.compile(r"^(20[1-4]\d)([01]\d)([0-3]\d)(?:[-T_ ]?(\d\d)(\d\d)(\d\d)?)?(?=Z?$)")
CLOCK = re.compile(r"(?<![\d+])(\d\d?):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?")
# What dateutil does not know, or misreads: it takes GMT+2 for two hours behind, as POSIX does.
ASIDES = re.compile(r'["@]|\(.*\)|\[[A-Z_/]+\]|(?:GMT|UTC)(?=[-+])|(?<=/\d{4}):|(?<=[-+]\d{4}) [A-Z]+$')


def parse_date(cell: str, day_first: bool | None = None) -> tuple[float, float | None] | None:
    """Returns the local time in seconds since 1970 or midnight, and any offset from UTC that is written."""
    if found := COMPACT.match(cell):
        cell = "{}-{}-{} {}:{}:{}".format(*found.groups("00")) + cell[found.end() :]
    # dateutil is slow, so it reads each hour once.
    rest_s = 0.0
    if found := CLOCK.search(cell):
        rest_s = 3600 * (found[1] == "24") + 60 * int(found[2]) + float((found[3] or "0").replace(",", "."))
        cell = f"{cell[: found.start()]}{found[1].replace('24', '23')}:00{cell[found.end() :]}"
    hour = parse_hour(cell, day_first) if len(cell) < 80 else None
    return hour and (hour[0] + rest_s, hour[1])


@lru_cache(16384)
def parse_hour(cell: str, day_first: bool | None) -> tuple[float, float | None] | None:
    text = " ".join(ASIDES.sub(" ", cell.upper()).split())
    is_clock = re.fullmatch(r"\d\d?(?::00| ?(?=[AP]\.?M))[A-Z. ]*(?:[-+][\d:]+)?", text)
    if found := DAY_AND_MONTH.search(text):
        # Nobody puts the month first in a date with dots.
        first = found[2] == "." or (int(found[3]) <= 12 if day_first is None else day_first)
        month, day = found.group(3, 1) if first else found.group(1, 3)
        text = f"{text[: found.start(1)]}{('20' + found[4])[-4:]}-{month}-{day}{text[found.end(4) :]}"
    with suppress(ValueError, ArithmeticError, KeyError):
        if is_clock or (re.search(r"\d", text) and not NUMBER.fullmatch(text)):
            date = parser.parse(text, default=datetime(1970, 1, 1), tzinfos=written_offset_s)  # noqa: DTZ001
            if is_clock or 1970 < date.year < 2200 or "1970" in text:
                shown = date.replace(tzinfo=UTC).timestamp()
                return shown, shown - date.timestamp() if date.tzinfo else None
    return None


def has_format(cell: str, format: str) -> bool:
    with suppress(ValueError):
        return bool(time.strptime(cell, format))
    return False


def written_offset_s(zone: str | None, offset: int | None) -> int | None:
    # CST and IST each name several zones, so --time-zone decides.
    return 3600 * ZONES_H[zone.lower()] if zone and offset is None and zone not in ("CST", "IST") else offset


def zone_named(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Refusal(f"{name!r} is not a time zone. Write it like Europe/Berlin, or UTC.") from None


def zone_in(heading: str) -> tzinfo | None:
    """Returns the zone in a heading like minute_utc, Time (UTC+2), Time (PST) or Time [Europe/Berlin]."""
    if found := re.search(r"(?:utc|gmt) ?([-+])([01]?\d)(?::?([0-5]\d))?", heading, re.I):
        return timezone(int(found[1] + "1") * timedelta(hours=int(found[2]), minutes=int(found[3] or 0)))
    if found := re.search(r"[A-Z]\w+(?:/[\w-]+){1,2}", heading):
        with suppress(Refusal):
            return zone_named(found[0])
    hours = next((ZONES_H[word] for word in names.words(heading) if word in ZONES_H), None)
    return None if hours is None else timezone(timedelta(hours=hours))
