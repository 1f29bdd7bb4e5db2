import re
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from fleetops.access import audit
from fleetops.access.models import Event, Scope, User
from fleetops.access.permissions import permitted_fleets


@pytest.fixture(autouse=True)
def logged_in(client, admin):
    client.force_login(admin)


def secret_in(page):
    return re.search('class="secret">([^<]+)', page.text)[1]


def logs_in(name, password):
    return Client().post("/login/", {"username": name, "password": password}).status_code == 302


def test_a_user_is_added_granted_reset_disabled_and_removed_and_the_log_says_so(client, fleet):
    first = secret_in(client.post("/users/", {"user": "", "user-name": "maria"}))
    assert logs_in("maria", first)
    maria = User.objects.get(username="maria")
    granting = {"grant": "", "grant-scope": "decide", "grant-fleet": fleet.id, "grant-expires": "7d"}
    assert (
        "decide on chat until"
        in client.post("/users/maria/", granting, follow=True).client.get("/users/").text
    )
    assert permitted_fleets(maria, Scope.DECIDE).fleet_ids == {fleet.id}
    client.post("/users/maria/", {"withdraw": maria.grants.get().id})
    assert not permitted_fleets(maria, Scope.DECIDE)
    second = secret_in(client.post("/users/maria/", {"reset": ""}))
    assert (logs_in("maria", first), logs_in("maria", second)) == (False, True)
    client.post("/users/maria/", {"disable": ""})
    assert not logs_in("maria", second)
    client.post("/users/maria/", {"remove": ""})
    assert client.get("/users/maria/").status_code == 404
    noted = Event.objects.filter(actor="admin").exclude(topic="login").order_by("id")
    assert [each.text.split()[0] for each in noted] == [
        "Added",
        "Granted",
        "Revoked",
        "Set",
        "Disabled",
        "Removed",
    ]
    assert not {first, second} & set(client.get("/audit/").text.split())


def test_a_group_is_added_granted_joined_left_and_removed(client, make_user):
    maria = make_user("maria")
    page = client.post("/users/", {"group": "", "group-name": "on-call"}).url
    client.post(page, {"grant": "", "grant-scope": "operate"})
    for change, holds in (
        ({"member": "", "member-user": "maria"}, True),
        ({"leave": "maria"}, False),
        ({"member": "", "member-user": "maria"}, True),
        ({"remove": ""}, False),
    ):
        assert client.post(page, change, follow=True).status_code == 200
        assert permitted_fleets(maria, Scope.OPERATE).everywhere == holds


@pytest.mark.parametrize(
    ("path", "sent", "message"),
    [
        ("/users/", {"user": "", "user-name": "Maria R"}, "lower-case letters"),
        ("/users/", {"user": "", "user-name": "admin"}, "already exists"),
        ("/users/admin/", {"disable": ""}, "only admin"),
        ("/users/admin/", {"profile": ""}, "only admin"),
        ("/users/admin/", {"withdraw": "x"}, "already been revoked"),
        ("/users/admin/", {"grant": "", "grant-scope": "administer"}, "valid choice"),
        (
            "/users/admin/",
            {"grant": "", "grant-scope": "infer", "grant-expires": "9" * 30 + "y"},
            "Nothing was",
        ),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(client, path, sent, message):
    before = Event.objects.count()
    page = client.post(path, sent)
    assert (page.status_code, message in page.text, Event.objects.count()) == (400, True, before)


def test_the_audit_log_is_filtered_paged_and_kept_for_a_year(client, admin):
    for number in range(120):
        audit.log_event(admin, Event.Topic.KEY, f"<b>Number {number}.")
    first = client.get("/audit/?topic=key&q=admin+number").text
    older = re.search(r'href="(\?[^"]+)">Older', first)[1].replace("&amp;", "&")
    shown = re.findall(r"&lt;b&gt;Number (\d+)", first + client.get(f"/audit/{older}").text)
    assert shown == [str(number) for number in range(119, -1, -1)]
    assert client.get("/audit/?before=x").status_code == 400
    Event.objects.filter(topic="key").update(at=timezone.now() - timedelta(days=366))
    audit.delete_expired()
    assert set(Event.objects.values_list("topic", flat=True)) == {"user", "login"}
