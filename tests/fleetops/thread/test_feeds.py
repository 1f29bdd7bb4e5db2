from xml.etree import ElementTree

from fleetops.fleets.decisions import decide
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.thread.views import public
from tests.support.records import publish_shape


def texts(response, path):
    return [element.text for element in ElementTree.fromstring(response.content).iterfind(path)]


def test_a_feed_carries_the_head_and_routine_entries_push_nothing_out(client, admin, fleet, make_fleet):
    make_fleet("other")
    decide(admin, fleet, Proposal(1, "a < b & ]]>"))
    for _ in range(50):
        publish_shape(fleet)
    site, own = client.get("/feed.atom"), client.get("/fleets/chat/feed.atom")
    assert site["Content-Type"].startswith("application/atom+xml")
    assert texts(site, "{*}head") == texts(own, "{*}head") == [f"56 {log.head().digest}"]
    assert texts(own, "{*}entry/{*}title")[-3:] == [
        "chat goes from 2 to 1 replica",
        "chat starts at 2 replicas (superseded)",
        "chat serves an unnamed model",
    ]
    assert "a &lt; b &amp; ]]&gt;" in texts(own, "{*}entry/{*}summary")[-3]
    assert "other starts at 2 replicas" in texts(site, "{*}entry/{*}title")


def test_ids_stay_when_the_site_moves(client, fleet, settings):
    before = texts(client.get("/feed.atom"), ".//{*}id")
    settings.PUBLIC_URL = "https://moved.example.org"
    assert texts(client.get("/feed.atom"), ".//{*}id") == before
    assert len(set(before)) == 4


def test_the_sitemap_leads_to_every_entry_also_in_parts(client, fleet, settings, monkeypatch):
    whole = texts(client.get("/sitemap.xml"), "{*}url/{*}loc")
    assert {f"{settings.PUBLIC_URL}/{path}" for path in ("fleets/chat/", "entries/1/", "entries/3/")} < set(
        whole
    )
    monkeypatch.setattr(public, "SITEMAP_ENTRIES", 2)
    parts = [
        client.get(url.removeprefix(settings.PUBLIC_URL))
        for url in texts(client.get("/sitemap.xml"), ".//{*}loc")
    ]
    assert sorted(url for part in parts for url in texts(part, ".//{*}loc")) == sorted(whole)


def test_llms_txt_gives_each_fleets_size(client, fleet, settings):
    assert f"- [chat]({settings.PUBLIC_URL}/fleets/chat/): 2 replicas" in client.get("/llms.txt").text
