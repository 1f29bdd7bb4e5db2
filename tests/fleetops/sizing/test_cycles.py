import random
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from fleetops.sizing.cycles import cycle_at, one_cycle_from


def calendar(cycle_s, zone):
    return SimpleNamespace(cycle_s=cycle_s, time_zone=zone)


@pytest.mark.parametrize(("day", "hours"), [((3, 29), 23), ((10, 25), 25), ((7, 1), 24)])
def test_a_day_is_as_long_as_its_clock_says(day, hours):
    berlin, noon = calendar(86400, "Europe/Berlin"), datetime(2026, *day, 12, tzinfo=UTC)
    assert cycle_at(berlin, noon).seconds == hours * 3600
    assert one_cycle_from(berlin, noon - timedelta(days=1)).seconds == hours * 3600


def test_a_week_begins_on_monday():
    week = cycle_at(calendar(7 * 86400, "Asia/Kolkata"), datetime(2026, 12, 26, tzinfo=UTC))
    assert week.begins == datetime(2026, 12, 20, 18, 30, tzinfo=UTC)


@pytest.mark.parametrize("zone", ["UTC", "America/Santiago", "America/Havana", "Australia/Lord_Howe"])
@pytest.mark.parametrize("cycle_s", [60, 3600, 5000, 8 * 3600, 86400, 7 * 86400])
def test_cycles_have_no_gaps_and_no_overlaps(zone, cycle_s):
    chance, fleet = random.Random(0), calendar(cycle_s, zone)
    for month, day in ((3, 8), (4, 4), (9, 5), (10, 3), (11, 1)):
        for _ in range(40):
            moment = datetime(2026, month, day, tzinfo=UTC) + timedelta(seconds=chance.uniform(0, 2 * 86400))
            cycle = cycle_at(fleet, moment)
            assert cycle.begins <= moment < cycle.ends
            assert cycle_at(fleet, cycle.ends).begins == cycle.ends
            assert cycle_at(fleet, cycle.begins) == cycle
