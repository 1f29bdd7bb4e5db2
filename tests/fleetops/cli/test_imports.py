import json
from datetime import timedelta

import pytest

from fleetops.access.models import Event, Scope
from fleetops.access.permissions import Denied
from fleetops.errors import Refusal
from fleetops.fleets.metrics import rollups
from fleetops.record import log
from fleetops.sizing.traffic import store
from tests.support.commands import run
from tests.support.importing import new_shapes
from tests.support.traffic import backdate, measure, midnight, swell


@pytest.fixture
def seen(make_observed):
    return make_observed()


@pytest.fixture
def hourly(tmp_path):
    def write(days_ago, values, column="requests", name="traffic.csv"):
        rows = (
            f"{midnight(days_ago) + timedelta(hours=at):%FT%TZ},{each}\n" for at, each in enumerate(values)
        )
        (path := tmp_path / name).write_text(f"time,{column}\n" + "".join(rows))
        return path

    return write


def days(*factors):
    return [round(factor * each) for factor in factors for each in swell(200, 1200, 24)]


def total(fleet):
    return round(store.load(fleet, midnight(30), midnight(0)).total)


@pytest.mark.slow
def test_a_dry_run_changes_nothing_and_previews_what_the_site_then_publishes(seen, hourly):
    run(f"import seen {hourly(9, days(1, 1, 1, 1))}")
    published, head, before = new_shapes(seen), log.head(), total(seen)
    line = f"import seen {hourly(6, days(2, 1, 1))}"
    said = run(f"{line} --dry-run")
    assert f"it would replace the {sum(days(1)):,} requests" in said
    assert "would sign 2 new shapes, on the public record" in said
    assert f"would supersede the shapes in these entries: {published[-1].seq}." in said
    foretold = json.loads(run(f"{line} --dry-run --json"))["would_publish"]
    assert (new_shapes(seen), log.head(), total(seen), seen.imports.count()) == ([], head, before, 1)
    run(line)
    corrected, *new = new_shapes(seen)
    assert foretold["superseded_shapes"] == corrected.content["supersedes"]
    assert foretold["new_shapes"] == [each.content["window"] for each in new]
    foretold = json.loads(run("imports withdraw seen 2 --why Wrong --dry-run --json"))["would_publish"]
    assert (foretold["superseded_shapes"], foretold["withdrawn_shapes"]) == (
        [corrected.seq],
        [each.seq for each in new],
    )
    assert total(seen) == sum(days(1, 1, 1, 2, 1, 1))


def test_the_list_has_each_import_and_who_withdrew_it_and_why(seen, hourly):
    assert run("imports list seen") == "There are no imports.\n"
    run(f"import seen {hourly(5, [10] * 24, name='right.csv')}")
    for _ in range(2):
        said = run(f"import seen {hourly(5, [30] * 48, name='wrong.csv')}")
    assert "Nothing is new" in said
    assert "brings back the 240 requests" in run(
        f"imports withdraw seen 2 --until {midnight(4):%F} --why Half"
    )
    assert json.loads(run("imports list seen --json"))["imports"][1]["state"] == "partly withdrawn"
    assert "720 requests" in run("imports withdraw seen 2 --why 'The log of\nanother fleet.'")
    _, right, wrong, _, last = run("imports list seen").splitlines()
    assert [right.split()[at] for at in (0, 1, 4, 5, 7)] == ["1", "stored", "240", "admin", "right.csv"]
    assert [wrong.split()[at] for at in (0, 1, 4, 7)] == ["2", "withdrawn", "1,440", "wrong.csv"]
    assert last.startswith("admin withdrew import 2 at")
    assert last.endswith(": The log of another fleet.")
    assert total(seen) == 240
    assert Event.objects.filter(fleet_id=seen.id, text__startswith="withdrew import 2").count() == 2


def test_undated_traffic_does_not_go_back_to_the_place_that_it_was_withdrawn_from(seen, tmp_path):
    (path := tmp_path / "day.csv").write_text("window_start_s,requests\n0,5\n3600,6\n7200,7\n")
    run(f"import seen {path} --start 2020-01-01")
    run("imports withdraw seen 1 --why 'The wrong year.'")
    assert json.loads(run(f"import seen {path} --json"))["from"] > "2021"


def test_listing_takes_metrics_or_decide_and_withdrawing_takes_decide(seen, fleet, hourly, make_user):
    run(f"import seen {hourly(5, days(1))}")
    make_user("maria", Scope.METRICS, seen)
    make_user("omar", Scope.DECIDE, fleet)
    assert "traffic.csv" in run("imports list seen --as maria")
    for line in (
        "withdraw seen 1 --why No --as maria",
        "withdraw seen 1 --why No --as omar",
        "list seen --as omar",
    ):
        with pytest.raises(Denied):
            run(f"imports {line}")
    with pytest.raises(Refusal, match="chat has no import 1"):
        run("imports withdraw chat 1 --why No --as omar")


@pytest.mark.parametrize(
    ("column", "value", "fault"),
    [("requests", 10**14, "requests a second at"), ("replicas", 10**7, "10,000,000 ready replicas")],
)
def test_impossible_traffic_is_refused_unless_the_user_insists(fleet, hourly, column, value, fault):
    line = f"import chat {hourly(30, [value] * 24, column)}"
    for more in ("", "--dry-run"):
        with pytest.raises(Refusal, match=f"{fault}.*Nothing was imported.*--force"):
            run(f"{line} {more}")
    assert not fleet.traffic.imported().exists()
    assert fault in run(f"{line} --force")
    run("imports withdraw chat 1 --why Wrong")
    assert not fleet.traffic.imported().exists()


@pytest.mark.parametrize(
    ("first", "second", "refused"),
    [
        (days(1, 1, 1), days(50, 50, 50), True),
        (days(50, 50, 50), days(1, 1, 1), True),
        (days(1), [*days(1), 10**6], True),
        (days(1000), days(1), True),
        (days(1, 1, 1), days(10, 10, 10), False),
        # A launch, a quiet night, and a day after one.
        (days(1, 1, 1), days(100), False),
        (days(100, 100, 100), [0, 1, 2], False),
        ([0, 1, 2], days(30), False),
    ],
)
def test_traffic_far_out_of_line_with_what_is_stored_is_refused(seen, hourly, first, second, refused):
    run(f"import seen {hourly(9, first)}")
    line = f"import seen {hourly(5, second)}"
    if refused:
        with pytest.raises(Refusal, match=r"far out of line.*imports list seen.*--force"):
            run(line)
        assert total(seen) == sum(first)
    assert "This is import 2." in run(line + " --force" * refused)


@pytest.mark.parametrize(("hours", "refused"), [(2, False), (72, True)])
def test_what_the_routers_counted_is_compared_too_once_there_are_days_of_it(fleet, hourly, hours, refused):
    measure(fleet, midnight(4), [0.1] * hours * 6, step_s=600)
    rollups.roll_up()
    line = f"import chat {hourly(20, days(100, 100, 100))}"
    if refused:
        with pytest.raises(Refusal, match="what chat has routed"):
            run(line)
    assert "This is import 1." in run(line + " --force" * refused)


def test_the_right_file_replaces_a_wrong_one_if_the_other_stored_days_agree_with_it(seen, hourly):
    run(f"import seen {hourly(14, days(1, 1, 1))}")
    run(f"import seen {hourly(11, days(*[50] * 7))} --force")
    assert "This is import 3." in run(f"import seen {hourly(11, days(*[1] * 7))}")
    with pytest.raises(Refusal, match="far out of line"):
        run(f"import seen {hourly(11, days(*[50] * 7))}")


def test_with_nothing_else_to_compare_the_refusal_names_the_import_to_withdraw(seen, hourly):
    run(f"import seen {hourly(9, days(50, 50, 50))}")
    line = f"import seen {hourly(9, days(1, 1, 1))}"
    with pytest.raises(Refusal, match="`imports withdraw seen 1 --why REASON`"):
        run(line)
    run("imports withdraw seen 1 --why REASON")
    assert "This is import 2." in run(line)


def test_a_dry_run_previews_cold_starts_and_first_outcomes(seen, hourly):
    backdate(decision := seen.decisions.get(), midnight(4))
    said = run(f"import seen {hourly(4, days(1, 1))} --dry-run")
    assert f"may publish outcomes: {decision.entry_id}." in said
    assert "cold starts" not in said
    starts = hourly(9, [70, 90], "cold_start_s")
    said = run(f"import seen {starts} --dry-run")
    assert ("cold starts would change" in said, "outcomes" in said) == (True, False)
    run(f"import seen {starts}")
    assert "cold starts would change" in run("imports withdraw seen 1 --why Wrong --dry-run")
