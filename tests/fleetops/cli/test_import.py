import json
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import CommandError
from django.utils import timezone

from fleetops.access.models import Scope
from fleetops.access.permissions import Denied
from fleetops.errors import Refusal
from fleetops.fleets.lifecycle import fleet_named
from fleetops.sizing.traffic import store
from tests.support.commands import run

DAY = datetime(2025, 3, 1, tzinfo=UTC)


@pytest.fixture
def observed(admin):
    run("fleet add seen --observed --time-zone Europe/Berlin")
    return fleet_named("seen")


@pytest.fixture
def dated(tmp_path):
    def write(name="day.csv", start=DAY, count=10, more=""):
        rows = (f"{(start + timedelta(hours=hour)).isoformat()},{count}\n" for hour in range(24))
        (path := tmp_path / name).write_text("time,requests\n" + "".join(rows) + more)
        return path

    return write


@pytest.fixture
def undated(tmp_path):
    def write(count=10):
        rows = (f"{3600 * hour},{count}\n" for hour in range(20))
        (path := tmp_path / f"{count}.csv").write_text("window_start_s,requests\n" + "".join(rows))
        return path

    return write


def total(fleet):
    return store.load(fleet, *store.extent(fleet)).total


@pytest.mark.parametrize("kind", ["observed", "fleet"])
def test_an_import_says_what_it_stored_and_a_second_counts_nothing(request, kind, dated):
    fleet = request.getfixturevalue(kind)
    said = run(f"import {fleet} {dated()}")
    assert "240 requests over 1 day, from 2025-03-01T00:00:00Z until 2025-03-02T00:00:00Z" in said
    assert said.endswith(f" advise {fleet}\n")
    assert "Nothing is new" in run(f"import {fleet} {dated()}")
    assert total(fleet) == 240


def test_files_given_together_add_up_and_a_later_import_replaces_what_it_overlaps(observed, dated):
    run(f"import seen {dated('a.csv')} {dated('b.csv', count=5)}")
    assert total(observed) == 24 * 15
    said = run(f"import seen {dated(start=DAY + timedelta(hours=12), count=1)}")
    assert "For 12 h of that, it replaces the 180 requests" in said
    assert total(observed) == 12 * 15 + 24


def test_one_bad_file_stores_nothing(observed, dated):
    with pytest.raises(Refusal, match=r"bad\.csv.*26"):
        run(f"import seen {dated()} {dated('bad.csv', more='2025-03-02T00:00:00+00:00,many')}")
    assert store.extent(observed) is None


def test_traffic_in_the_future_is_refused(observed, dated, undated):
    with pytest.raises(Refusal, match=r"future.*time zone"):
        run(f"import seen {dated(start=timezone.now().replace(microsecond=0) - timedelta(hours=12))}")
    with pytest.raises(Refusal, match=r"future.*--start"):
        run(f"import seen {undated()} --start 2999-01-01")
    assert (store.extent(observed), observed.undated_imports.count()) == (None, 0)


def test_undated_traffic_keeps_its_place_and_replaces_nothing(observed, undated):
    first, other, again = (json.loads(run(f"import seen {undated(count)} --json")) for count in (10, 7, 10))
    assert (again["from"], again["changed"]) == (first["from"], False)
    assert other["until"] <= first["from"]
    assert total(observed) == 20 * 17


def test_start_is_in_the_fleets_time_zone_and_only_for_undated_traffic(observed, dated, undated):
    run(f"import seen {undated()} --start 2025-03-01")
    assert store.extent(observed)[0] == DAY - timedelta(hours=1)
    with pytest.raises(Refusal, match="has its own"):
        run(f"import seen {dated()} --start 2025-03-01")
    with pytest.raises(CommandError, match="is not a time like"):
        run(f"import seen {undated()} --start 0001-01-01")


def test_importing_takes_the_decide_scope_on_that_fleet(observed, fleet, make_user, dated):
    make_user("maria", Scope.DECIDE, observed)
    assert "--as maria" in run(f"import seen {dated()} --as maria")
    with pytest.raises(Denied):
        run(f"import chat {dated()} --as maria")
