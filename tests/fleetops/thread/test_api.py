import json
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.fleets.decisions import decide
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.record.format import encode

DECISIONS = "/api/fleets/chat/decisions/"
ASKED = {"fixed": 1, "why": "Quiet"}


def post(path, document, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return Client(enforce_csrf_checks=True).post(path, document, "application/json", headers=headers)


@pytest.fixture
def own_key(fleet, make_user, register_key):
    return register_key(make_user("maria", Scope.DECIDE, fleet))


def drafted(key):
    return post("/api/fleets/chat/drafts/", ASKED | {"fingerprint": key.fingerprint()}).json()["body"]


def signed(body, key):
    return {"body": body, "signature": key.sign(body.encode()).decode()}


@pytest.mark.slow
def test_the_record_reads_as_json(client, admin, fleet, settings):
    for _ in range(20):
        decide(admin, fleet, Proposal(1, "Again"))
    first = client.get("/api/entries/?kind=decision").json()
    second = client.get(first["next"].removeprefix(settings.PUBLIC_URL)).json()
    assert ([entry["seq"] for entry in first["entries"] + second["entries"]], second["next"]) == (
        [*range(23, 2, -1)],
        None,
    )
    entry = client.get("/api/entries/4/").json()
    assert (entry["links"], entry["backlinks"]) == ({"cites": [2], "replaces": [3]}, {"replaces": [5]})
    assert entry["body"] == client.get("/log/000004.body.json").json()
    [current] = client.get("/api/fleets/").json()["fleets"]
    assert current == client.get("/api/fleets/chat/").json()
    assert (
        current["size"]["floor"],
        current["decision"]["seq"],
        client.get("/api/").json()["head"]["seq"],
    ) == (1, 23, 23)


@pytest.mark.parametrize("path", ["/api/entries/9/", "/api/fleets/none/", "/api/none/"])
def test_what_is_not_there_is_a_404_in_json(client, fleet, path):
    response = client.get(path)
    assert (response.status_code, list(response.json())) == (404, ["error"])


def test_a_temporary_range_is_drafted_signed_and_logged(fleet, own_key):
    until = (timezone.now() + timedelta(hours=1)).replace(microsecond=0)
    asked = {"floor": 0, "ceiling": 3, "queue_target_s": 0.25, "until": until.isoformat(), "why": "Busy"}
    asked["fingerprint"] = own_key.fingerprint()
    assert post("/api/fleets/chat/drafts/", asked | {"fixed": 1}).status_code == 400
    body = post("/api/fleets/chat/drafts/", asked).json()["body"]
    assert post(DECISIONS, signed(body, own_key)).status_code == 201
    logged = fleet.decision_in_force()
    assert (logged.floor, logged.ceiling, logged.queue_target_s, logged.ends_at) == (0, 3, 0.25, until)


def test_a_key_writes_with_its_own_scopes_and_a_login_does_not(client, admin, fleet):
    replying, deciding = (create_key(admin, admin, [scope]) for scope in (Scope.REPLY, Scope.DECIDE))
    client.force_login(admin)
    assert client.post(DECISIONS, ASKED, "application/json").status_code == 401
    assert [post(DECISIONS, ASKED, key).status_code for key in ("wrong", replying, deciding)] == [
        401,
        403,
        201,
    ]
    assert post(DECISIONS, ASKED | {"replacing": 3}, deciding).status_code == 409
    reply = post("/api/entries/", {"kind": "reply", "entry": 4, "text": "Why?"}, replying).json()
    lesson = post(
        "/api/entries/", {"kind": "lesson", "fleet": "chat", "title": "A", "text": "B"}, replying
    ).json()
    assert (reply["headline"], lesson["headline"]) == ("admin replies to entry 4", "A")


@pytest.mark.parametrize(
    "sent",
    [
        "",
        "[]",
        "[" * 10**5,
        '{"fixed": "1", "why": "a"}',
        '{"fixed": 1, "why": "\\ud800"}',
        '{"signature": 1}',
    ],
    ids=len,
)
def test_a_malformed_request_is_a_400(admin, fleet, sent):
    response = post(DECISIONS, sent, create_key(admin, admin, [Scope.DECIDE]))
    assert (response.status_code, list(response.json())) == (400, ["error"])


def test_a_signed_decision_needs_no_other_key_and_cannot_be_replayed(admin, fleet, own_key):
    sent = signed(drafted(own_key), own_key)
    assert post(DECISIONS, sent).json()["signed_by"] == own_key.fingerprint()
    decide(admin, fleet, Proposal(3, "Later"))
    log.append(draft_redaction(admin, 5, "Why"))
    again = post(DECISIONS, sent).json()
    assert (again["seq"], again["body"], log.head().seq, fleet.decision_in_force().floor) == (5, None, 7, 3)


@pytest.mark.parametrize(
    "change",
    [
        {"log": "SHA256:other"},
        {"kind": "key"},
        {"fleet": {"id": "0" * 32, "name": "chat"}},
        {"author": {"name": "admin", "type": "person"}},
        {"author": {"name": "maria", "type": "site"}},
        {"author": {}},
        {"previous_size": None},
        {"replaces": None},
        {"size": {"floor": 1, "ceiling": 9}},
        {"size": {"floor": 0, "ceiling": 0}, "removes": True},
        {"prediction": {}},
        {"redacts": 3},
        {"salt": ""},
    ],
    ids=str,
)
def test_a_signed_body_is_logged_only_as_the_site_would_draft_it(fleet, own_key, change):
    body = encode(json.loads(drafted(own_key)) | change).decode()
    assert post(DECISIONS, signed(body, own_key)).status_code in (400, 403, 404, 409)
    assert log.head().seq == 4


def test_a_published_signature_reveals_nothing_of_other_fleets(admin, fleet, make_fleet, register_key):
    key = register_key(admin)
    post(DECISIONS, sent := signed(drafted(key), key))
    make_fleet("hidden", level="private")
    hidden, absent = (post(f"/api/fleets/{name}/decisions/", sent) for name in ("hidden", "absent"))
    assert (hidden.status_code, hidden.text.replace("hidden", "absent")) == (404, absent.text)


def test_only_one_who_may_decide_learns_how_many_servers_a_fleet_lists(own_key):
    body = post(
        "/api/fleets/chat/drafts/", ASKED | {"fixed": 9, "fingerprint": own_key.fingerprint()}
    ).json()["body"]
    assert "at most 3" in post(DECISIONS, signed(body, own_key)).text


def test_a_signature_grants_no_scope_and_covers_only_its_bytes(fleet, own_key, make_user, register_key):
    outsider = register_key(make_user("outsider"))
    assert post(DECISIONS, signed(drafted(outsider), outsider)).status_code == 403
    assert (
        "does not match"
        in post(DECISIONS, signed(drafted(own_key), own_key) | {"body": drafted(own_key)}).text
    )
