"""Converts local times to Unix time, across daylight-saving changes."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.importers import names
from fleetops.sizing.traffic.trace import Floats

# Clocks change only on a quarter of an hour.
QUARTER_S = 900
ZONES_H = {"z": 0, "utc": 0, "gmt": 0, "wet": 0, "west": 1, "bst": 1, "cet": 1, "cest": 2, "eet": 2}
ZONES_H |= {"eest": 3, "msk": 3, "sgt": 8, "hkt": 8, "jst": 9, "kst": 9, "aest": 10, "aedt": 11, "nzst": 12}
ZONES_H |= {"nzdt": 13, "brt": -3, "est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6}
ZONES_H |= {"pst": -8, "pdt": -7}
# Each names several zones, so --time-zone decides.
SHARED_ZONES = {"cst", "ist"}


def zone_named(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise Refusal(f"{name!r} is not a time zone. Write it like Europe/Berlin, or UTC.") from None


def zone_in(heading: str) -> tzinfo | None:
    """Returns the zone in a heading like minute_utc, Time (UTC+2), Time (PST) or Time [Europe/Berlin]."""
    if found := re.search(r"(?:utc|gmt) ?([-+])([01]?\d)(?::?([0-5]\d))?", heading, re.I):
        offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return timezone(offset if found[1] == "+" else -offset)
    if found := re.search(r"[A-Z]\w+(?:/[\w-]+)+", heading):
        with suppress(Refusal):
            return zone_named(found[0])
    if re.search("utc|gmt", heading, re.I):
        return UTC
    hours = next((ZONES_H[word] for word in names.words(heading) if word in ZONES_H), None)
    return None if hours is None else timezone(timedelta(hours=hours))


class LocalTime:
    """Converts one file's times in file order, which alone distinguishes the runs of a repeated hour."""

    def __init__(self, zone: tzinfo) -> None:
        self.zone = zone
        self.newest_first: bool | None = None
        # By day: the last time seen in its repeated hour, and how often time has turned back there.
        self.repeats: dict[float, tuple[float, int]] = {}

    def unix(self, shown: Floats) -> Floats:
        if (fixed := self.zone.utcoffset(None)) is not None:
            return shown - fixed.total_seconds()
        if self.newest_first is None:
            self.newest_first = bool(np.sign(np.diff(shown)).sum() < 0)
        quarters, which = np.unique(shown // QUARTER_S * QUARTER_S, return_inverse=True)
        early, late = (np.array([self.offset_s(at, fold) for at in quarters])[which] for fold in (0, 1))
        times: Floats = shown - early
        repeated = early > late
        for day in np.unique(shown[repeated] // 86400):
            rows = np.flatnonzero(repeated & (shown // 86400 == day))
            shift_s = (early - late)[rows]
            last, turned = self.repeats.get(day, (shown[rows[0]], int(self.newest_first)))
            steps = np.diff(shown[rows], prepend=last) * (-1 if self.newest_first else 1)
            turns = turned + np.cumsum(steps <= -shift_s / 2)
            times[rows] += turns % 2 * shift_s
            self.repeats[day] = shown[rows[-1]], int(turns[-1])
        return times

    def offset_s(self, shown: float, fold: int) -> float:
        return shown - datetime.fromtimestamp(shown, UTC).replace(tzinfo=self.zone, fold=fold).timestamp()

    def other_fold(self, at: float) -> float:
        """Returns the other Unix time with the same local time, or `at` if there is none."""
        local = datetime.fromtimestamp(at, self.zone)
        return local.replace(fold=1 - local.fold).timestamp()
