"""What a released version stored is found by this one's search, and shown by its pages."""

import pytest

from fleetops.record.models import Entry
from tests.support.released import RELEASES

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda each: each.name)


def test_every_entry_is_found_by_its_headline_date_and_number(restored, client):
    def entries(**filters):
        return client.get("/api/entries/", filters).json()["entries"]

    readable = [each for each in (*entries(before=21), *entries()) if each["body"]]
    assert len(readable) > 15
    for entry in readable:
        assert entries(q=f"#{entry['seq']}")[0] == entry
        assert entry in entries(q=f"{entry['headline']} {entry['time']}"), entry["headline"]


def test_every_chart_over_time_names_its_time_zone(restored, client):
    named = 0
    for entry in Entry.objects.all():
        if entry.body.public:
            page = client.get(f"/entries/{entry.seq}/").text
            over_time = [each for each in entry.content.get("charts", ()) if each["x_label"] != "Start"]
            assert page.count("Times are in ") == len(over_time)
            named += len(over_time)
    assert named


def test_a_fleets_page_shows_its_cold_starts(restored, client):
    entry = Entry.objects.filter(body__kind="cold-start", body__public=True).latest("seq")
    page = client.get(f"/fleets/{entry.body.fleet_name}/").text
    assert f'<a href="/entries/{entry.seq}/">A new process</a>' in page
