"""Local times as Unix time, through changes of the clocks."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.trace import Floats

# Clocks change only on a quarter of an hour.
QUARTER_S = 900


class LocalTime:
    """Takes one file's times, in its order: only that tells apart the two runs of a repeated hour."""

    def __init__(self, name: str) -> None:
        try:
            self.zone = ZoneInfo(name)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise Refusal(f"{name!r} is not a time zone. Write it like Europe/Berlin, or UTC.") from None
        self.newest_first: bool | None = None
        # By day: the last time seen in its repeated hour, and how often time has turned back there.
        self.repeats: dict[float, tuple[float, int]] = {}

    def unix(self, shown: Floats) -> Floats:
        if self.zone.key == "UTC":
            return shown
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

    def twin(self, at: float) -> float:
        """The other moment at which the clocks showed the same; itself, if there is none."""
        local = datetime.fromtimestamp(at, self.zone)
        return local.replace(fold=1 - local.fold).timestamp()
