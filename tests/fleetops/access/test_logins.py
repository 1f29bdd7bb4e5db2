from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.test import Client
from django.utils import timezone

from fleetops.access.models import Event, Scope
from fleetops.access.users import change_user, disable_user, reset_password

RIGHT = "admin's password"


def log_in(password, name="admin", address="127.0.0.2"):
    return Client(REMOTE_ADDR=address).post("/login/", {"username": name, "password": password}).status_code


@pytest.mark.slow
def test_five_failures_lock_a_name_out_from_one_address_for_a_while(admin):
    assert [log_in("wrong") for _ in range(5)] == [200] * 4 + [429]
    assert (log_in(RIGHT), log_in(RIGHT, address="127.0.0.3")) == (429, 302)
    assert [
        "lockout" in each.text for each in Event.objects.filter(actor="", topic="login").order_by("id")
    ] == [False] * 4 + [True]
    AccessAttempt.objects.update(attempt_time=timezone.now() - timedelta(minutes=16))
    assert log_in(RIGHT) == 302


@pytest.mark.slow
def test_an_address_that_tries_many_names_is_locked_out_and_cannot_fill_the_log(admin):
    statuses = [log_in("wrong", f"name{number}") for number in range(55)]
    assert (statuses[0], statuses[-1], log_in(RIGHT)) == (200, 429, 429)
    assert Event.objects.filter(topic="login").count() <= 50


def test_a_new_password_ends_the_lockout(admin):
    assert [log_in("wrong") for _ in range(5)][-1] == 429
    assert log_in(reset_password(admin, admin)) == 302


@pytest.mark.parametrize("name", ["a" * 5000, "nul\0", "", "\N{SNOWMAN}"])
def test_a_strange_name_only_fails(admin, name):
    assert log_in("wrong", name) == 200


def test_logins_are_audited_without_what_was_typed(client, admin):
    log_in("wrong")
    log_in("wrong", name=RIGHT)
    client.post("/login/", {"username": "admin", "password": RIGHT})
    client.post("/logout/")
    assert list(
        Event.objects.filter(topic="login").order_by("id").values_list("actor", "address", "text")
    ) == [
        ("", "127.0.0.2", "A login failed, as admin."),
        ("", "127.0.0.2", "A login failed, as an unknown user."),
        ("admin", "127.0.0.1", "Logged in."),
        ("admin", "127.0.0.1", "Logged out."),
    ]


def test_a_proxys_header_counts_for_nothing_by_default(client, admin):
    for header in ("Remote-User", "X-Forwarded-User"):
        assert client.get("/account/", headers={header: "admin"}).status_code == 302


def test_a_trusted_header_logs_in_whom_it_names_for_as_long_as_it_does(settings, admin, make_user):
    settings.SSO_HEADER, client = "X-Forwarded-User", Client()
    change_user(admin, maria := make_user("maria", Scope.METRICS), email="Maria@example.org")

    def page(name, path="/account/"):
        return client.get(path, headers={"X-Forwarded-User": name} if name else {}, follow=True)

    assert "You are maria" in page("maria@EXAMPLE.org").text
    assert (page("maria", "/dashboard/").status_code, page("maria", "/users/").status_code) == (200, 403)
    assert "You are admin" in page("admin").text
    assert page(None).request["PATH_INFO"] == "/login/"
    disable_user(admin, maria)
    for name in ("maria", "newcomer"):
        assert "has no account here" in page(name).text
