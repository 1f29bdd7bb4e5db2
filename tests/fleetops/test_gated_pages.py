from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.access.models import Scope

GATED = [
    ("get", "/dashboard/chat/", Scope.METRICS),
    ("get", "/fleets/chat/decide/", Scope.DECIDE),
    ("post", "/fleets/chat/decide/", Scope.DECIDE),
    ("post", "/fleets/chat/release/", Scope.DECIDE),
    ("post", "/fleets/chat/lesson/", Scope.REPLY),
    ("post", "/entries/3/reply/", Scope.REPLY),
    ("post", "/entries/3/correct/", Scope.DECIDE),
    ("post", "/entries/3/outcome/", Scope.DECIDE),
]


@pytest.mark.parametrize(("method", "path", "scope"), GATED)
def test_only_a_rightful_holder_gets_in(client, fleet, make_fleet, make_user, method, path, scope):
    def status_for(user):
        client.force_login(user)
        return getattr(client, method)(path).status_code

    assert getattr(client, method)(path).url.startswith("/login/")
    for outsider in (
        make_user("no-grant"),
        make_user("other-scope", Scope.INFER),
        make_user("other-fleet", scope, make_fleet("other")),
        make_user("expired", scope, fleet, timezone.now() - timedelta(seconds=1)),
    ):
        assert status_for(outsider) == 403, outsider
    assert status_for(make_user("holder", scope, fleet)) == (400 if method == "post" else 200)


@pytest.mark.parametrize(
    "path", ["/dashboard/", "/admin/", "/admin/login/", "/admin/fleets/fleet/", "/entries/1/redact/"]
)
def test_site_wide_pages_refuse_strangers_and_mere_staff(client, fleet, make_user, path):
    assert client.get(path, follow=True).request["PATH_INFO"] == "/login/"
    staff = make_user("staff", Scope.DECIDE)
    staff.is_staff = True
    staff.save()
    client.force_login(staff)
    assert client.get(path, follow=True).status_code == 403


def test_a_refresh_after_the_login_has_ended_reloads_the_page(client, fleet):
    response = client.get("/dashboard/", headers={"HX-Request": "true"})
    assert (response.status_code, response["HX-Refresh"], response.content) == (403, "true", b"")
