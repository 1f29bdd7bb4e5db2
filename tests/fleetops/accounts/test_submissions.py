"""A form that shows a secret acts once, however often it is sent."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.core import serializers
from django.db import connection
from django.db.models import F
from django.test import Client

from fleetops.access.keys import active_key, revoke_key
from fleetops.access.models import Event, User
from fleetops.access.users import reset_password
from fleetops.accounts.models import Submission
from serving.router.auth import key_digest

KEY = {"key": "", "key-scopes": "metrics"}
FORMS = {
    "own key": ("/account/", KEY),
    "another's key": ("/users/maria/", KEY),
    "reset": ("/users/maria/", {"reset": ""}),
    "user": ("/users/", {"user": "", "user-name": "ivan"}),
}


@pytest.fixture
def client(admin, make_user):
    make_user("maria", "metrics")
    (client := Client(enforce_csrf_checks=True)).force_login(admin)
    return client


def filled(client, path, fields):
    return fields | {"csrfmiddlewaretoken": re.search('token" value="([^"]+)', client.get(path).text)[1]}


def secret_in(page):
    return "".join(re.findall('class="secret">([^<]+)', page.text))


def works(secret):
    return bool(active_key(key_digest(secret))) or any(
        each.check_password(secret) for each in User.objects.all()
    )


@pytest.mark.parametrize(("path", "fields"), FORMS.values(), ids=FORMS)
def test_a_repeat_shows_the_same_secret_and_a_late_one_none(client, path, fields):
    sent, before = filled(client, path, fields), Event.objects.count()
    first, second = (secret_in(client.post(path, sent)) for _ in range(2))
    assert (first, works(second)) == (second, True)
    stored = serializers.serialize("json", Submission.objects.all())
    assert [each for each in (first, sent["csrfmiddlewaretoken"]) if each in stored] == []
    Submission.objects.update(at=F("at") - timedelta(minutes=3))
    late = client.post(path, sent)
    assert (late.status_code, secret_in(late), "was sent before" in late.text) == (400, "", True)
    assert (Event.objects.count(), Submission.objects.get().answer, works(first)) == (before + 1, "", True)


def test_requests_at_the_same_moment_act_once(committing, client, admin):
    sent, together = filled(client, "/account/", KEY), threading.Barrier(4)

    def send(_):
        (own := Client()).cookies.update(client.cookies)
        together.wait()
        try:
            return secret_in(own.post("/account/", sent))
        finally:
            connection.close()

    with ThreadPoolExecutor(4) as pool:
        [secret] = set(pool.map(send, range(4)))
    assert (works(secret), admin.keys.count()) == (True, 1)


def test_a_fresh_page_or_other_values_act_again(client, admin):
    sent = filled(client, "/account/", KEY)
    for each in (sent, sent | {"key-label": "Second"}, filled(client, "/account/", KEY)):
        assert works(secret_in(client.post("/account/", each)))
    assert admin.keys.count() == 3


def test_a_secret_that_has_stopped_working_is_not_shown_again(client, admin):
    key, reset = filled(client, "/account/", KEY), filled(client, "/users/maria/", {"reset": ""})
    revoke_key(admin, secret_in(client.post("/account/", key)))
    client.post("/users/maria/", reset)
    newer = reset_password(admin, User.objects.get(username="maria"))
    assert [client.post(*each).status_code for each in (("/account/", key), ("/users/maria/", reset))] == [
        400
    ] * 2
    assert (works(newer), admin.keys.count()) == (True, 1)


def test_a_refused_form_is_not_remembered(client):
    sent = filled(client, "/users/", {"user": "", "user-name": "maria"})
    assert ["already exists" in client.post("/users/", sent).text for _ in range(2)] == [True, True]
    assert not Submission.objects.exists()


def test_an_admin_cannot_reset_the_password_that_their_login_rests_on(client):
    assert client.post("/users/admin/", filled(client, "/users/admin/", {"reset": ""})).status_code == 400
    assert works("admin's password")
