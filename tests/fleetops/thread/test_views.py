import re

import pytest

from fleetops.fleets.catalogue import remove_fleet
from fleetops.fleets.decisions import Proposal, decide
from fleetops.thread.views import PAGE_LENGTH
from tests.support.stranger import verified_bodies

PUBLIC_PAGES = ["/", "/fleets/chat/", "/entries/1/", "/entries/2/", "/entries/3/", "/entries/4/", "/log/"]


def listed(response):
    return [int(seq) for seq in re.findall(r'aria-label="Entry (\d+)"', response.text)]


@pytest.mark.parametrize("path", PUBLIC_PAGES)
def test_a_reader_needs_no_account_and_gets_no_cookie_script_or_address(client, admin, fleet, path):
    decide(admin, fleet, Proposal(1, "<script>alert(1)</script>"))
    response = client.get(path)
    assert (response.status_code, dict(response.cookies)) == (200, {})
    assert "<script" not in response.text
    assert "internal" not in response.text


def test_the_files_under_log_verify(client, fleet, tmp_path):
    bodies = verified_bodies(lambda name: client.get(f"/log/{name}").content, tmp_path)
    assert [body["kind"] for body in bodies] == ["key", "configuration", "decision"]


def test_decisions_link_to_each_other_both_ways(client, admin, fleet):
    decide(admin, fleet, Proposal(1, "Fewer & better"))
    old, new = (" ".join(client.get(f"/entries/{seq}/").text.split()) for seq in (3, 4))
    assert re.search(r'Replaced by</dt> ?<dd><a href="/entries/4/"', old)
    assert re.search(r'Replaces</dt> ?<dd><a href="/entries/3/"', new)
    assert all(
        text in new
        for text in ("chat goes from 2 to 1 replica", "Fewer &amp; better", "attested by the site")
    )
    assert ("In force" in old, "In force" in new) == (False, True)


def test_a_page_of_older_entries_does_not_shift(client, admin, fleet):
    for _ in range(PAGE_LENGTH):
        decide(admin, fleet, Proposal(1, "Again"))
    first = client.get("/")
    decide(admin, fleet, Proposal(1, "Later"))
    older = client.get("/" + re.search(r'rel="next" href="([^"]+)"', first.text)[1])
    assert listed(first) + listed(older) == list(range(PAGE_LENGTH + 3, 0, -1))


def test_a_fleets_page_has_its_entries_alone_and_outlives_it(client, admin, fleet, make_fleet):
    make_fleet("other")
    remove_fleet(admin, fleet, "Done")
    assert listed(client.get("/fleets/chat/")) == [6, 3, 2]


@pytest.mark.parametrize("path", ["/entries/9/", "/entries/0/", "/fleets/none/", "/log/none", "/?before=x"])
def test_what_is_not_there_is_a_404(client, fleet, path):
    assert client.get(path).status_code == 404
