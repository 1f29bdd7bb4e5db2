import html
import random
import re
from datetime import UTC, datetime
from xml.etree import ElementTree

import pytest
from django.utils import timezone

from fleetops.fleets.decisions import decide
from fleetops.fleets.entries.notes import Note, respond, write_lesson
from fleetops.fleets.entries.redaction import draft_redaction, draft_release
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.record.models import Body, Kind
from fleetops.thread import search, summaries
from fleetops.thread.pages import listing
from tests.fleetops.thread.views.test_public import listed
from tests.support.records import publish_shape


@pytest.fixture
def find(client):
    """The numbers of the entries found, which a page and the JSON must agree on."""

    def ask(q="", **filters):
        filters["q"] = q
        found = [each["seq"] for each in client.get("/api/entries/", filters).json()["entries"]]
        assert listed(client.get("/", filters)) == found
        return found

    return ask


@pytest.fixture
def at(monkeypatch):
    return lambda *parts: monkeypatch.setattr(timezone, "now", lambda: datetime(*parts, tzinfo=UTC))


def link(response, label):
    return html.unescape(re.search(f'href="([^"]+)">{label}<', response.text)[1])


def in_feed(response):
    links = ElementTree.fromstring(response.content).iterfind("{*}entry/{*}link")
    return [int(each.get("href").split("/")[-2]) for each in links]


@pytest.mark.slow
def test_every_headline_finds_its_entry(client, find, admin, make_observed):
    fleet = make_observed("llama-3.1:8b" + "x" * 52)
    decide(admin, fleet, Proposal(1000, "Why"))
    write_lesson(admin, fleet, Note("Text", title='"Größe" fell 1,200 (or 12%) on 3 May, at 9:05…'))
    for kind in (Kind.REPLY, Kind.CORRECTION, Kind.OUTCOME):
        respond(admin, kind, 4, Note("Text", verdict="right"))
    for entry in client.get("/api/entries/").json()["entries"]:
        assert entry["seq"] in find(entry["headline"]), entry["headline"]
        assert entry["seq"] in find(f"{entry['seq']} {entry['headline']}")
    feed = client.get("/feed.atom")
    titles = [each.text for each in ElementTree.fromstring(feed.content).iterfind("{*}entry/{*}title")]
    for seq, title in zip(in_feed(feed), titles, strict=True):
        assert seq in find(title), title


def test_any_text_matches_itself():
    pieces = ["24", "2024", "1,000", "3.5", "may", "Dec", "replicas", "entry", "#7", "12:30", "2026-03-04"]
    pieces += ["2026-03", "x1", *'Té,.-:("%']
    chance = random.Random(1)
    for _ in range(3000):
        text = "".join(chance.choice(pieces) + chance.choice(["", " ", " ", " "]) for _ in range(6))
        index = search.to_index(text)
        assert [term for term in search.query_terms(text) if term not in index] == [], text


def test_a_size_is_not_lost_among_other_numbers(find, admin, make_observed, at):
    at(2024, 3, 24, 12, 24, 24)
    fleet = make_observed("chat-24")
    to, away = (decide(admin, fleet, Proposal(size, "Why")).entry_id for size in (24, 240))
    for text in ("In 2024, replicas were dear.", "24.5 replicas", "124 replicas", "Replicas, on 24 Mar 2024"):
        write_lesson(admin, fleet, Note(text, title="Title"))
    assert find("24 replicas") == [away, to]
    assert find("240 replicas") == find("240") == [away]


def test_a_number_matches_only_whole(find, admin, fleet, at):
    at(2024, 3, 24, 12, 24, 24)
    texts = ["It took 24 s.", "2024", "24.5", "at 12:24", "1,024 of them"]
    seqs = [write_lesson(admin, fleet, Note(text, title="Title")).seq for text in texts]
    assert (find("title 24"), find("1024"), find("24.5")) == ([seqs[0]], [seqs[4]], [seqs[2]])


@pytest.mark.parametrize("typed", ["3", "#3", "entry 3", "Entry #3"])
def test_an_entrys_number_puts_it_first_however_many_mention_it(client, find, admin, fleet, typed):
    replies = [respond(admin, Kind.REPLY, 3, Note("Text")).seq for _ in range(listing.PAGE_LENGTH + 2)]
    first = find(typed)
    older = listed(client.get(link(client.get("/", {"q": typed}), "Older entries")))
    assert first[0] == 3
    assert [seq for seq in first + older if seq > 2] == [3, *reversed(replies)]
    assert 3 not in find(typed, kind="reply")


def test_dates_are_found_as_pages_show_them_and_as_iso(find, admin, fleet, at):
    seqs = []
    for day, hour in ((3, 23), (4, 0), (4, 23), (14, 0)):
        at(2021, 3, day, hour, 59, 59)
        seqs.append(write_lesson(admin, fleet, Note("Text", title="Title")).seq)
    fourth = [seqs[2], seqs[1]]
    for typed in ("4 Mar 2021", "4 March 2021", "2021-03-04", "March 4, 2021", "title 4 mar", "Mar 4"):
        assert find(typed) == fourth, typed
    assert find("4 Mar 2021, 23:59 UTC") == find("2021-03-04T23:59:59Z") == [seqs[2]]
    assert find("Mar 2021") == find("2021-03") == find("2021") == seqs[::-1]
    assert find(since="2021-03-04", until="4 Mar 2021") == fourth
    assert find(until="2021-03-03") == [seqs[0]]
    assert find(since="0001-01-01", until="9999-12-31", kind="lesson") == seqs[::-1]
    mention = write_lesson(admin, fleet, Note("The outage of 2021-03-04.", title="Title")).seq
    assert find("4 Mar 2021") == [mention, *fourth]


@pytest.mark.parametrize("query", ["since=soon", "until=2026-02-30", "until=2026-01-01&since=2026-01-02"])
def test_a_bad_date_is_named(client, fleet, query):
    for path in ("/", "/api/entries/", "/feed.atom", "/fleets/chat/feed.atom"):
        response = client.get(f"{path}?{query}")
        assert (response.status_code, query.split("=")[0] in response.text) == (400, True)


def test_authors_match_by_prefix(find, fleet, make_user):
    maria, mark, _, theo = (
        write_lesson(make_user(name, "reply"), fleet, Note("Text", title="Title")).seq
        for name in ("maria", "mark", "sam", "theo")
    )
    assert find(author="Mar") == [mark, maria]
    assert find(author="maria (a person)") == [maria]
    assert (find(author="the"), find(author="the s"), find(author="site")) == ([theo, 1], [1], [1])
    assert find(author="aria") == find(author="m_r") == find(author="%") == []


def test_paging_and_the_feed_keep_every_filter(client, admin, fleet, make_fleet, monkeypatch, settings):
    monkeypatch.setattr(listing, "PAGE_LENGTH", 2)
    other, wanted = make_fleet("other"), []
    for _ in range(5):
        wanted.insert(0, write_lesson(admin, fleet, Note("a&b", title="Title")).seq)
        write_lesson(admin, fleet, Note("Else", title="Title"))
        write_lesson(admin, other, Note("a&b", title="Title"))
    filters = {"q": "a&b", "fleet": "chat", "kind": "lesson", "author": "ad", "since": "1 Jan 2020"}
    second = client.get(link(client.get("/", filters), "Older entries"))
    assert listed(second) == wanted[2:4]
    assert listed(client.get(link(second, "Older entries"))) == wanted[4:]
    assert listed(client.get(link(second, "Newest entries"))) == wanted[:2]
    feed = link(second, "This search's feed")
    assert in_feed(client.get(feed)) == in_feed(client.get("/feed.atom", filters)) == wanted
    assert f'type="application/atom+xml" href="{html.escape(feed)}"' in second.text

    def follow(address):
        return client.get(address.removeprefix(settings.PUBLIC_URL)).json()

    first = client.get("/api/entries/", filters).json()
    assert [each["seq"] for each in follow(first["next"])["entries"]] == wanted[2:4]
    assert follow(follow(first["next"])["newest"]) == first


def test_a_filtered_feed_has_an_id_of_its_own_and_all_that_match(client, fleet):
    shapes = [publish_shape(fleet).seq for _ in range(12)]
    assert in_feed(client.get("/feed.atom?kind=shape")) == shapes[::-1]
    feeds = [client.get(f"/feed.atom?{query}") for query in ("", "kind=shape", "q=%01<")]
    assert len({ElementTree.fromstring(each.content).findtext("{*}id") for each in feeds}) == 3


def test_the_index_follows_a_change_of_wording(find, fleet, monkeypatch):
    assert find("chat starts") == [3]
    monkeypatch.setitem(summaries.HEADLINES, Kind.DECISION, lambda body, fleet: f"{fleet} is launched")
    monkeypatch.setattr(search, "edition", lambda: "the next")
    monkeypatch.setattr(search, "BATCH", 2)
    assert (find("chat is launched"), find("chat starts")) == ([3], [])


@pytest.mark.slow
def test_withheld_and_redacted_entries_are_found_only_by_what_is_public(client, find, admin, make_observed):
    public, private = make_observed("open"), make_observed("closed", level="private")
    redacted = write_lesson(admin, public, Note("secret, with 77 replicas", title="Title")).seq
    withheld = decide(admin, private, Proposal(77, "secret")).entry_id
    assert find("secret") == [redacted]
    log.append(draft_redaction(admin, redacted, "Why"))
    assert Body.objects.get(entry=redacted).words == ""
    for seq in (redacted, withheld):
        assert find(f"#{seq}")[0] == seq
        assert seq in find(since="2020-01-01")
        for guess in ("secret", "77", "77 replicas", "closed", "title"):
            assert find(guess) == find(f"#{seq} {guess}") == in_feed(client.get("/feed.atom", {"q": guess}))
            assert find(guess) == []
        assert seq not in find(f"#{seq}", author="admin")
    assert in_feed(client.get("/feed.atom", {"q": f"#{withheld}"})) == []
    client.force_login(admin)
    assert find("secret") == [withheld]
    assert in_feed(client.get("/feed.atom?q=secret")) == []
    client.logout()
    log.append(draft_release(admin, private, [withheld], "Why"))
    assert find("77 replicas") == [withheld]


def test_an_entry_that_is_redacted_while_it_is_indexed_stays_erased(admin, fleet, monkeypatch):
    seq, to_index = write_lesson(admin, fleet, Note("secret", title="Title")).seq, search.to_index

    def redact_meanwhile(text):
        if "secret" in text:
            log.append(draft_redaction(admin, seq, "Why"))
        return to_index(text)

    monkeypatch.setattr(search, "to_index", redact_meanwhile)
    search.update_index()
    assert Body.objects.get(entry=seq).words == ""
