import re
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleetops.fleets.decisions import decide
from fleetops.fleets.entries.notes import Note, respond, write_lesson
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.fleets.lifecycle import remove_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.record.models import Kind
from fleetops.record.text import MAX_CITES
from fleetops.thread.pages.listing import PAGE_LENGTH
from tests.support.crawling import crawl
from tests.support.forms import words
from tests.support.independent_verifier import verified_bodies
from tests.support.records import publish_shape


def listed(response):
    return [int(seq) for seq in re.findall(r'id="entry-(\d+)"', response.text)]


def linked(response, label):
    return [
        int(seq)
        for seq in re.findall(
            r'<dd><a href="/entries/(\d+)/',
            re.search(f"(?s)<dt>{label}</dt>.*?(<dt>|</dl>)", response.text)[0],
        )
    ]


def test_a_reader_needs_no_account_and_gets_no_cookie_or_script(client, admin, fleet):
    decide(admin, fleet, Proposal(1, "<script>a</script>", rejected=["<script>"], prediction="<script>"))
    write_lesson(admin, fleet, Note("Text", title="<script>"))
    responses = crawl(client, ["/", '/?q=<script>&author="><script>'])
    del responses["/login/"]
    assert {"/entries/5/", "/fleets/chat/feed.atom", "/log/000004.body.json", "/verify.sh"} <= set(responses)
    for path, response in responses.items():
        assert (response.status_code, dict(response.cookies)) == (200, {}), path
        assert "<script" not in response.text or path.endswith(".json"), path


def test_the_files_under_log_verify(client, fleet, tmp_path):
    bodies = verified_bodies(lambda name: client.get(f"/log/{name}").content, tmp_path)
    assert [body["kind"] for body in bodies] == ["key", "configuration", "decision"]


def test_the_front_page_says_how_big_who_why_and_how_it_turned_out(client, admin, fleet):
    decide(admin, fleet, Proposal(3, "Requests **queued**."))
    respond(admin, Kind.OUTCOME, 4, Note("Still did.", verdict="wrong"))
    in_force = words(client.get("/")).split("Entries, newest first")[0]
    for message in (
        "3 replicas chat",
        "with up to 8 slots",
        "Requests queued.",
        "by admin (a person)",
        "admin says that it turned out wrong",
    ):
        assert message in in_force


def test_a_decision_shows_its_reasons_and_evidence(client, admin, fleet):
    shape = publish_shape(fleet)
    decide(admin, fleet, Proposal(1, "Fewer & better", [shape.seq], ["Two: idle"], "No queue"))
    page = words(client.get("/entries/5/"))
    for message in (
        "In force",
        "Before 2 replicas After 1 replica",
        "Fewer & better",
        "Two: idle",
        "No queue",
    ):
        assert message in page
    assert "Fewer &amp; better" in client.get("/entries/5/").text
    assert "chat · Superseded" in words(client.get("/entries/3/"))


def test_every_reference_links_both_ways(client, admin, fleet):
    decide(admin, fleet, Proposal(1, "Why"))
    respond(admin, Kind.CORRECTION, 3, Note("Text"))
    respond(admin, Kind.OUTCOME, 3, Note("Text", verdict="right"))
    log.append(draft_redaction(admin, 3, "Why"))
    for source, there, target, back in [
        (4, "Cites", 2, "Cited by"),
        (4, "Logged after", 3, "Followed by"),
        (5, "Corrects", 3, "Corrected by"),
        (6, "Outcome of", 3, "Outcomes"),
        (7, "Redacts", 3, "Redacted by"),
    ]:
        assert linked(client.get(f"/entries/{source}/"), there) == [target]
        assert linked(client.get(f"/entries/{target}/"), back) == [source]
    assert "Corrected in entry 5" in client.get("/").text


def test_a_chart_has_its_table_and_every_figure_its_source(client, fleet):
    response = client.get(f"/entries/{publish_shape(fleet).seq}/")
    assert "Plateau 61.5% of peak simulated" in words(response)
    assert "Day 0, % of peak (imported)" in words(response)
    assert "01:00 13.37 33.37 25 Dec 02:00 no data no data" in words(response)
    assert re.search(r'<path class="series-1" d="M[^M"]+M[^M"]+"', response.text), "a gap breaks the line"


@pytest.mark.slow
def test_a_page_of_older_entries_does_not_shift(client, admin, fleet):
    for _ in range(PAGE_LENGTH):
        decide(admin, fleet, Proposal(1, "Again"))
    first = client.get("/")
    decide(admin, fleet, Proposal(1, "Later"))
    older = client.get(re.search(r'rel="next" href="([^"]+)"', first.text)[1])
    assert listed(first) + listed(older) == list(range(PAGE_LENGTH + 3, 0, -1))


@pytest.mark.slow
@pytest.mark.any_database
def test_routine_and_withheld_entries_bury_nothing_and_stay_reachable(client, admin, fleet, make_fleet):
    private = make_fleet("private", level="private")
    for _ in range(30):
        publish_shape(fleet)
        decide(admin, private, Proposal(1, "Again"))
    assert listed(client.get("/")) == [65, 64, 3, 2, 1]
    assert listed(client.get("/fleets/chat/")) == [64, 62, 3, 2]
    assert {f"/entries/{seq}/" for seq in range(1, 66)} <= set(crawl(client, ["/"]))


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("fleet=other", [6, 5, 4]),
        ("kind=decision", [5, 3]),
        ("author=Maria", [6]),
        ("q=GRÖSSE+100%25", [6]),
        ("q=begin&fleet=chat", [3]),
        ("q=b_gin", []),
        ("author=the+site", [1]),
        ("about=4", [5]),
        ("q=&fleet=&kind=&author=&before=3", [2, 1]),
    ],
)
def test_filters_and_search(client, fleet, make_fleet, make_user, query, found):
    other = make_fleet("other")
    write_lesson(make_user("maria", "reply"), other, Note("At 100% load", title="Größe"))
    assert listed(client.get(f"/?{query}")) == found


def test_a_fleets_page_has_its_entries_alone_and_outlives_it(client, admin, fleet, make_fleet):
    make_fleet("other")
    remove_fleet(admin, fleet, "Done")
    assert listed(client.get("/fleets/chat/")) == [6, 3, 2]


@pytest.mark.slow
@pytest.mark.any_database
def test_no_text_makes_a_page_large(client, admin, make_fleet):
    worst = "'" * 120
    fleets = [make_fleet(f"{number}".rjust(64, "f"), contact=worst, device=worst) for number in range(8)]
    for fleet in fleets:
        decide(admin, fleet, Proposal(1, worst * 500))
    cited = []
    for _ in range(MAX_CITES):
        cited.append(write_lesson(admin, fleets[0], Note(worst * 500, title=worst)).seq)
        shape = [publish_shape(fleets[0], largest=True) for _ in range(3)][-1]
    decision = decide(admin, fleets[0], Proposal(1, "Why", cited[1:])).entry_id
    for _ in range(12):
        for seq in (decision, shape.seq):
            respond(admin, Kind.REPLY, seq, Note(worst * 500))
            write_lesson(admin, fleets[0], Note("Text", [seq], worst))
    paths = ["/", f"/?before={shape.seq}", f"/entries/{decision}/", f"/entries/{shape.seq}/", "/feed.atom"]
    assert max(len(client.get(path).content) for path in paths) < 100_000
    for number in range(192):
        make_fleet(f"a-fleet-with-a-long-name-{number}")
    front = client.get("/")
    assert (len(front.content) < 100_000, front.text.count("<tr><td>")) == (True, 200)


@pytest.mark.slow
def test_an_unchanged_page_costs_a_304_and_two_queries(client, admin, fleet, monkeypatch):
    later = timezone.now() + timedelta(seconds=5)
    monkeypatch.setattr(timezone, "now", lambda: later)
    paths = ["/", "/entries/3/", "/feed.atom", "/api/entries/", "/log/HEAD", "/sitemap.xml", "/llms.txt"]
    first = {path: client.get(path) for path in paths}
    for path, response in first.items():
        with CaptureQueriesContext(connection) as queries:
            assert client.get(path, headers={"If-None-Match": response["ETag"]}).status_code == 304
        assert len(queries) == 2
        assert client.get(path, headers={"If-Modified-Since": response["Last-Modified"]}).status_code == 304
    log.append(draft_redaction(admin, 3, "Why"))
    for path, response in first.items():
        for header, known in (("If-None-Match", "ETag"), ("If-Modified-Since", "Last-Modified")):
            assert client.get(path, headers={header: response[known]}).status_code == 200
    client.force_login(admin)
    assert "no-store" in client.get("/")["Cache-Control"]


@pytest.mark.parametrize(
    "path", ["/entries/9/", "/entries/0/", "/fleets/none/", "/fleets/a%00/", "/log/none"]
)
def test_what_is_not_there_is_a_404(client, fleet, path):
    assert client.get(path).status_code == 404


@pytest.mark.parametrize("query", ["before=x", "before=" + "9" * 30, "kind=" + "x" * 99, "q=%00"])
def test_a_bad_filter_is_named(client, fleet, query):
    for path in ("/", "/api/entries/"):
        response = client.get(f"{path}?{query}")
        assert (response.status_code, query.split("=")[0] in response.text) == (400, True)
