"""Search finds the entries that a released version stored, and the pages show them."""

import pytest
from django.utils.html import escape

from fleetops.record.models import Entry
from tests.support.released import RELEASES

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("release", RELEASES, ids=lambda each: each.name)]


def test_every_entry_is_found_by_its_headline_date_and_number(restored, client):
    def entries(**filters):
        return client.get("/api/entries/", filters).json()["entries"]

    readable = [each for each in (*entries(before=21), *entries()) if each["body"]]
    assert len(readable) > 15
    for entry in readable:
        assert entries(q=f"#{entry['seq']}")[0] == entry
        assert entry in entries(q=f"{entry['headline']} {entry['time']}"), entry["headline"]


def test_every_public_entry_has_a_page_with_its_charts(restored, client):
    titles = 0
    for entry in Entry.objects.filter(body__public=True):
        page = client.get(f"/entries/{entry.seq}/")
        assert page.status_code == 200
        for chart in entry.content.get("charts", ()):
            assert escape(chart["title"]) in page.text
            titles += 1
    assert titles


def test_a_fleets_page_links_to_its_cold_starts(restored, client):
    entry = Entry.objects.filter(body__kind="cold-start", body__public=True).latest("seq")
    page = client.get(f"/fleets/{entry.body.fleet_name}/").text
    assert f'href="/entries/{entry.seq}/"' in page
