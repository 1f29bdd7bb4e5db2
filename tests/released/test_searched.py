"""What a released version stored is found by this one's search."""

import pytest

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
