from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.access.models import Event, Grant
from fleetops.errors import Refusal
from tests.support.commands import run


@pytest.fixture(autouse=True)
def grantees(client, admin, fleet, make_user):
    make_user("maria")
    run("group add crew")
    client.force_login(admin)


@pytest.mark.parametrize(("grantee", "page"), [("maria", "/users/maria/"), ("@crew", "/groups/crew/")])
@pytest.mark.parametrize(("first", "message"), [("", "with no expiry"), ("--expires 90d", "there until")])
def test_a_shorter_grant_replaces_no_longer_one(client, grantee, page, first, message):
    run(f"grant {grantee} decide {first}")
    before = Grant.objects.get().expires_at, Event.objects.count()
    with pytest.raises(Refusal, match=message):
        run(f"grant {grantee} decide --expires 1h")
    refused = client.post(page, {"grant": "", "grant-scope": "decide", "grant-expires": "1h"})
    assert (refused.status_code, message in refused.text) == (400, True)
    assert (Grant.objects.get().expires_at, Event.objects.count()) == before


def test_a_grant_is_renewed_and_an_extension_is_named():
    run("grant maria decide --expires 1h")
    Grant.objects.update(expires_at=timezone.now() - timedelta(days=1))
    assert "extends" not in run("grant maria decide --expires 1h")
    assert "extends a grant that was valid until" in run("grant maria decide --expires 2h")
    assert "extends" in run("grant maria decide")
    assert ("extends" in Event.objects.latest("id").text, Grant.objects.get().expires_at) == (True, None)
    assert run("grant maria decide") == "maria has 'decide' on every fleet.\n"


def test_an_expiry_that_will_end_nothing_says_so():
    for line in ("grant maria decide", "grant @crew operate", "group join crew maria"):
        run(line)
    assert "through a grant on every fleet" in run("grant maria decide --fleet chat --expires 1h")
    assert "through a grant on every fleet" in run("grant @crew operate --fleet chat --expires 1h")
    assert "through the group crew" in run("grant maria operate --expires 1h")
    assert "keep it" not in run("grant maria metrics --expires 1h")
