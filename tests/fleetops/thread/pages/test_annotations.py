"""A measured verdict stays, and a correction shows wherever its entry is quoted."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.record import log
from fleetops.sizing.outcomes.publisher import publish_outcomes
from fleetops.sizing.traffic.store import store
from fleetops.thread.export.writer import export
from fleetops.thread.pages.contexts import MAX_CARDS
from tests.support.commands import run
from tests.support.forms import words
from tests.support.traffic import rates


@pytest.fixture
def judged(make_observed):
    """Entry 3 is a decision, and entry 4 the site's verdict of wrong."""
    fleet, began = make_observed(cycle_s=3600), timezone.now().replace(microsecond=0)
    store(fleet, rates([5] * 70, 60, began, ready=2, late_share=0.83))
    publish_outcomes(fleet, began + timedelta(hours=2))
    assert (log.head().seq, log.head().content["verdict"]) == (4, "wrong")
    return fleet


def above_the_entries(client, path):
    return words(client.get(path)).partition("Entries, newest first")[0]


def test_an_opinion_stands_beside_the_measured_verdict_under_its_authors_name(judged, client):
    run("outcome 3 --verdict right --text 'It felt fine.'")
    for path in ("/", "/fleets/seen/"):
        page = above_the_entries(client, path)
        assert "As measured, it turned out wrong" in page
        assert page.count("turned out right") - page.count("0 turned out right") == page.count(
            "admin says that it"
        )
    assert "17% within target wrong : it missed its target admin says that it turned out right" in page
    turned_out = words(client.get("/entries/3/")).partition("How it turned out")[2]
    assert turned_out.index("Decision 3 on seen turned out wrong") < turned_out.index(
        "admin says that decision 3"
    )
    shown = client.get("/api/fleets/seen/").json()
    assert (shown["outcome"]["seq"], shown["outcome"]["body"]["verdict"]) == (4, "wrong")
    assert [(each["body"]["author"]["name"], each["body"]["verdict"]) for each in shown["opinions"]] == [
        ("admin", "right")
    ]


def test_no_number_of_opinions_pushes_the_measured_verdict_off_the_page(judged, client):
    for number in range(12):
        run(f"outcome 3 --verdict right --text 'Fine, {number}.'")
    assert "Decision 3 on seen turned out wrong" in words(client.get("/entries/3/"))


@pytest.mark.slow
def test_a_table_of_many_fleets_shows_the_same(judged, make_observed, client):
    run("outcome 3 --verdict right --text 'It felt fine.'")
    run("correct 3 --text 'It was three.'")
    run("decide seen --fixed 4 --from 1d --why More")
    for number in range(MAX_CARDS):
        make_observed(f"other{number}")
    page = above_the_entries(client, "/")
    for message in ("Corrected in entry 6 wrong", "admin says that it turned out right", "by entry 7"):
        assert message in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seq", "quoting"),
    [
        (2, "/ /fleets/seen/ /entries/3/"),
        (3, "/ /fleets/seen/ /entries/2/ /entries/4/ /entries/5/ /entries/6/"),
        (4, "/ /fleets/seen/ /entries/3/"),
        (5, "/entries/3/"),
        (6, "/ /fleets/seen/ /entries/3/"),
    ],
)
def test_a_correction_shows_wherever_its_entry_is_quoted(judged, client, tmp_path, seq, quoting):
    run("reply 3 --text 'Is it enough?'")
    run("decide seen --fixed 4 --from 1d --why More")
    export(tmp_path / "copy")
    run(f"correct {seq} --text 'That was not so.'")
    export(tmp_path / "copy")
    for path in quoting.split():
        assert "Corrected in entry 7" in above_the_entries(client, path), path
        assert "Corrected in entry 7" in (tmp_path / f"copy{path}index.html").read_text(), path
    assert client.get(f"/api/entries/{seq}/").json()["corrected_by"] == 7
    assert "Corrected in entry 7" in client.get("/feed.atom").text


def test_a_corrected_configuration_is_flagged_above_its_cold_starts(judged, client):
    run("correct 2 --text 'It is another model.'")
    assert "Corrected in entry 5" in above_the_entries(client, "/fleets/seen/").partition("Cold starts")[2]
