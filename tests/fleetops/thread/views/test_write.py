import html
import re
import shlex
from datetime import timedelta

import pytest
from django.db import OperationalError
from django.utils import timezone

from fleetops.access.models import Grant, Scope
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import remove_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from tests.support.commands import run
from tests.support.forms import as_previewed
from tests.support.records import add_samples

FORM = "/fleets/chat/decide/"
FILLED = {
    "fixed": 1,
    "why": "The night is *quiet*.",
    "cite": "1, #2",
    "rejected": "Two\r\n\r\nNone",
    "replacing": 3,
}


@pytest.fixture
def staff(client, fleet, make_user):
    client.force_login(make_user("maria", Scope.DECIDE, fleet))
    return client


def test_the_form_previews_then_logs_a_decision_under_the_users_name(staff, fleet):
    assert "<em>quiet</em>" in staff.post(FORM, FILLED).text
    sent = as_previewed(staff, FORM, FILLED)
    assert log.head().seq == 3
    assert [staff.post(FORM, sent).url for _ in range(2)] == ["/entries/4/"] * 2
    content = fleet.decision_in_force().entry.content
    assert (content["author"]["name"], content["cites"], content["rejected"]) == (
        "maria",
        [1, 2],
        ["Two", "None"],
    )


def test_the_form_schedules_a_range(staff, fleet):
    begins = (timezone.now() + timedelta(days=1)).replace(second=0, microsecond=0)
    filled = FILLED | {"ceiling": 3, "queue_target": 0.5, "begins": f"{begins:%Y-%m-%dT%H:%M}"}
    staff.post(FORM, as_previewed(staff, FORM, filled))
    logged = fleet.latest_decision()
    assert (logged.floor, logged.ceiling, logged.queue_target_s, logged.begins_at) == (1, 3, 0.5, begins)
    assert fleet.decision_in_force().entry_id == 3


@pytest.mark.parametrize(
    ("path", "filled"),
    [
        ("/fleets/chat/lesson/", {"title": "Title", "text": "Text", "measured": 3600}),
        ("/entries/3/reply/", {"text": "Text"}),
        ("/entries/3/correct/", {"text": "Text"}),
        ("/entries/3/outcome/", {"text": "Text", "verdict": "right", "measured": 0}),
        ("/entries/3/redact/", {"why": "Why"}),
        ("/fleets/chat/release/", {"why": "Why"}),
    ],
)
def test_in_every_form_a_double_click_makes_one_entry(client, admin, make_fleet, path, filled):
    add_samples(make_fleet("chat", level="private"))
    client.force_login(admin)
    sent = as_previewed(client, path, filled)
    assert [client.post(path, sent).url for _ in range(2)] == ["/entries/4/"] * 2
    assert log.head().seq == 4


def test_only_what_was_previewed_is_published(staff, admin, fleet):
    configure(admin, fleet, FleetSettings(level="private"))
    reply = as_previewed(staff, "/entries/3/reply/", {"text": "Between us"})
    edited = staff.post(FORM, as_previewed(staff, FORM, FILLED) | {"fixed": 0})
    configure(admin, fleet, FleetSettings(level="lessons"))
    for response in (
        edited,
        staff.post(FORM, FILLED | {"publish": ""}),
        staff.post("/entries/3/reply/", reply),
    ):
        assert "differs from the last preview" in response.text
    assert log.head().seq == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"fixed": 9}, "at most 3"), ({"fixed": "x"}, "whole number"), ({"cite": "99"}, "no entry 99")],
)
def test_an_error_is_named_and_the_text_is_kept(staff, fleet, change, cause):
    response = staff.post(FORM, FILLED | change)
    assert (response.status_code, cause in response.text, FILLED["why"] in response.text) == (400, True, True)


@pytest.mark.parametrize(
    "failure", ["logged out", "grant revoked", "token expired", "fleet removed", "database"]
)
def test_the_text_survives_any_failure(staff, admin, fleet, monkeypatch, failure):
    def unavailable(*arguments):
        raise OperationalError("database is locked")

    sent = as_previewed(staff, FORM, FILLED)
    staff.handler.enforce_csrf_checks = True
    {
        "logged out": staff.logout,
        "grant revoked": Grant.objects.all().delete,
        "token expired": lambda: staff.cookies.pop("csrftoken"),
        "fleet removed": lambda: remove_fleet(admin, fleet, "Done"),
        "database": lambda: monkeypatch.setattr(log, "append", unavailable),
    }[failure]()
    response = staff.post(FORM, sent)
    assert response.status_code in (400, 403)
    assert re.search(r"<textarea[^>]*>\s*" + re.escape(FILLED["why"]), response.text)
    assert not fleet.decisions.filter(floor=1).exists()


def test_an_author_who_was_overtaken_is_told_and_may_send_again(staff, admin, fleet):
    sent = as_previewed(staff, FORM, FILLED)
    decide(admin, fleet, Proposal(3, "More"))
    told = staff.post(FORM, sent)
    assert "admin set this fleet to 3 in entry 4" in told.text
    assert 'name="replacing" value="4"' in told.text
    assert staff.post(FORM, as_previewed(staff, FORM, FILLED | {"replacing": 4})).url == "/entries/5/"


def test_where_own_keys_are_required_the_form_ends_in_a_command_that_works(
    served, client, admin, fleet, register_key
):
    configure(admin, fleet, FleetSettings(own_key_required=True))
    key, why = register_key(admin), "-It's $(quiet)\r\nnow"
    client.force_login(admin)
    preview = client.post(FORM, FILLED | {"why": why}).text
    assert 'name="publish"' not in preview
    command = shlex.split(html.unescape(re.search(r"(?s)<code>fleetops (.*?)</code>", preview)[1]))
    run(shlex.join([*command[:-1], str(key.path)]))
    assert (log.head().content["text"], log.head().body.signer) == ("-It's $(quiet)\nnow", key.fingerprint())
