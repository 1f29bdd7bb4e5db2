"""Finds where a fleet's cycles begin and end. They follow its time zone, so a day may have 23 or 25 hours."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from fleetops.fleets.models import DAY_S, Fleet
from fleetops.times import rfc3339

POINTS, WEEKLY_POINTS, SHORTEST_POINT_S = 48, 56, 5
# Cycles of several days count from this Monday, so that a week begins on one.
FIRST_DAY = datetime(2001, 1, 1)  # noqa: DTZ001


@dataclass(frozen=True)
class Cycle:
    begins: datetime
    ends: datetime

    @property
    def seconds(self) -> float:
        return (self.ends - self.begins).total_seconds()


def cycle_at(fleet: Fleet, moment: datetime) -> Cycle:
    zone, moment = ZoneInfo(fleet.time_zone), moment.astimezone(UTC)
    days, rest_s = divmod(fleet.cycle_s, DAY_S)
    if not rest_s:
        return _days_at(zone, int(days), moment)
    # Cycles that divide a day begin at each midnight, and the last of a short day is cut there.
    day = None if DAY_S % fleet.cycle_s else _days_at(zone, 1, moment)
    origin, length = day.begins if day else _midnight(zone, 0), timedelta(seconds=fleet.cycle_s)
    begins = origin + (moment - origin) // length * length
    return Cycle(begins, min(begins + length, day.ends) if day else begins + length)


def one_cycle_from(fleet: Fleet, moment: datetime) -> Cycle:
    """Returns a period of one cycle's wall-clock length that begins at `moment`."""
    zone = UTC if fleet.cycle_s % DAY_S else ZoneInfo(fleet.time_zone)
    ends = moment.astimezone(zone) + timedelta(seconds=fleet.cycle_s)
    return Cycle(moment.astimezone(UTC), ends.astimezone(UTC))


def step_s(cycle_s: float) -> float:
    """Returns the seconds that each point of a shape covers."""
    wanted = POINTS if cycle_s % (7 * DAY_S) else WEEKLY_POINTS
    return cycle_s / min(wanted, cycle_s // SHORTEST_POINT_S)


def stated(cycle: Cycle) -> dict[str, str]:
    return {"from": rfc3339(cycle.begins), "until": rfc3339(cycle.ends)}


def _days_at(zone: ZoneInfo, days: int, moment: datetime) -> Cycle:
    first = math.floor((moment.astimezone(zone).date() - FIRST_DAY.date()).days / days) * days
    cycle = Cycle(_midnight(zone, first), _midnight(zone, first + days))
    # If the clock is put back across midnight, the evening repeats after the next day has begun.
    return cycle if moment < cycle.ends else Cycle(cycle.ends, _midnight(zone, first + 2 * days))


def _midnight(zone: ZoneInfo, day: int) -> datetime:
    return (FIRST_DAY + timedelta(days=day)).replace(tzinfo=zone).astimezone(UTC)
