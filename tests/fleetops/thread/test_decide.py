import pytest
from django.test import Client

from fleetops.access.models import Scope
from fleetops.fleets.decisions import Proposal, decide

FORM = "/fleets/chat/decide/"
FILLED = {"fixed": 1, "why": "The night is quiet.", "cite": "1, #2", "replacing": 3}


@pytest.fixture
def staff(client, fleet, make_user):
    client.force_login(make_user("maria", Scope.DECIDE, fleet))
    return client


def test_the_form_logs_a_decision_under_the_users_name(staff, fleet):
    assert staff.post(FORM, FILLED).url == "/entries/4/"
    content = fleet.decision_in_force().entry.content
    assert (content["author"]["name"], content["size"]["floor"], content["cites"]) == ("maria", 1, [1, 2])


def test_a_double_click_makes_one_entry(staff):
    assert [staff.post(FORM, FILLED).url for _ in range(2)] == ["/entries/4/"] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"fixed": 9}, "at most 3"), ({"fixed": "x"}, "whole number"), ({"cite": "99"}, "no entry 99")],
)
def test_an_error_is_named_and_the_text_is_kept(staff, fleet, change, cause):
    response = staff.post(FORM, FILLED | change)
    assert (response.status_code, cause in response.text, FILLED["why"] in response.text) == (400, True, True)
    assert fleet.decisions.count() == 1


def test_an_author_who_was_overtaken_is_told_and_may_send_again(staff, admin, fleet):
    decide(admin, fleet, Proposal(3, "More"))
    told = staff.post(FORM, FILLED)
    assert "admin set this fleet to 3 in entry 4" in told.text
    assert 'name="replacing" value="4"' in told.text
    assert staff.post(FORM, FILLED | {"replacing": 4}).url == "/entries/5/"


def test_a_post_without_the_forms_token_is_refused(admin, fleet):
    forged = Client(enforce_csrf_checks=True)
    forged.force_login(admin)
    assert forged.post(FORM, FILLED).status_code == 403
