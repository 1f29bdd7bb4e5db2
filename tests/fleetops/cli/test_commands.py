import io
import json
from argparse import ArgumentTypeError
from datetime import timedelta

import pytest

from fleetops.access.keys import active_key
from fleetops.access.models import User
from fleetops.access.permissions import Denied
from fleetops.cli.flags.common import duration
from fleetops.errors import Refusal
from fleetops.fleets.controller.routing import routing_table_of
from fleetops.fleets.models import Fleet
from serving.protocol.routing_table import RoutingConfig, RoutingPolicy
from serving.router.auth import key_digest
from tests.support.commands import run


def test_a_url_fleet_starts_at_the_number_of_its_urls_and_a_model_fleet_at_one(admin, tiny_model):
    run("fleet add far --url http://127.0.0.1:1/v1 --url http://127.0.0.1:2/v1 --slots 3")
    run(f"fleet add near --model {tiny_model}")
    run(f"fleet add off --model {tiny_model} --fixed 0 --why 'Not yet.'")
    fleets = json.loads(run("fleet list --json"))["fleets"]
    assert [(fleet["name"], fleet["floor"], fleet["slots"]) for fleet in fleets] == [
        ("far", 2, 3),
        ("near", 1, 8),
        ("off", 0, 8),
    ]
    run("fleet remove far")
    assert "far" not in run("fleet list").split()


def test_staff_decide_under_their_own_name_for_as_long_as_they_hold_the_grant(fleet):
    password = run("user add maria").split()[-1]
    assert User.objects.get(username="maria").check_password(password)
    run("grant maria decide --fleet chat --expires 7d")
    assert "decide on chat until" in run("user list")
    assert "/entries/4/" in run("decide chat --fixed 1 --why Quiet --as maria")
    assert fleet.decision_in_force().entry.content["author"]["name"] == "maria"
    run("revoke maria decide")
    with pytest.raises(Denied):
        run("decide chat --fixed 2 --why Busy --as maria")


@pytest.mark.parametrize(
    "line",
    [
        "status",
        "decide chat --fixed 1 --why Why",
        "fleet add new --url http://127.0.0.1:1/v1",
        "fleet list",
        "fleet remove chat",
        "user add eve --admin",
        "user list",
        "user remove admin",
        "fleet set chat --level full",
        "lesson chat --title Title --text Text",
        "reply 3 --text Text",
        "correct 3 --text Text",
        "outcome 3 --verdict right --text Text",
        "redact 3 --why Why",
        "release chat --all --why Why",
        "signer rotate-site",
        "grant maria decide",
        "revoke maria infer",
        "key create admin --scope infer",
        "key set fo_0123456789 --max-concurrent none",
        "fleet set chat --no-upstream-key",
    ],
)
def test_every_command_checks_who_acts(fleet, make_user, line):
    make_user("maria", "infer")
    with pytest.raises(Denied):
        run(line + " --as maria")


def test_with_two_admins_a_command_must_say_who_acts(fleet):
    run("user add second --admin")
    with pytest.raises(Refusal, match="--as USER"):
        run("decide chat --fixed 1 --why Why")


def test_an_empty_fleet_name_does_not_grant_on_every_fleet(make_user):
    make_user("maria")
    with pytest.raises(Refusal, match="no fleet"):
        run("grant maria decide --fleet ''")


@pytest.mark.parametrize("typed", ["a long password", "a long password\n", "\ufeffa long password\r\n"])
def test_a_password_is_read_however_its_file_was_saved(admin, monkeypatch, typed):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed, newline=""))
    run("user add maria --password-stdin")
    assert User.objects.get(username="maria").check_password("a long password")


def test_key_create_prints_the_key_alone_and_warns_apart(make_user, capsys):
    make_user("maria")
    [key] = run("key create maria --scope infer").splitlines()
    assert "grant maria infer" in capsys.readouterr().err
    [listed] = json.loads(run("key list --json"))["keys"]
    assert active_key(key_digest(key)).id == listed["id"]
    run(f"key revoke {listed['id']}")
    assert active_key(key_digest(key)) is None


def test_a_keys_limits_are_set_changed_and_lifted(admin):
    key = run("key create admin --scope infer --max-concurrent 2 --tokens-per-minute 9000").strip()
    said = run(f"key set {key} --max-concurrent none --requests-per-minute 60")
    assert said.endswith("is limited to 60 requests a minute, 9,000 tokens a minute.\n")
    [listed] = json.loads(run("key list --json"))["keys"]
    assert [listed[name] for name in ("max_concurrent", "requests_per_minute")] == [None, 60]
    with pytest.raises(Refusal, match="--max-concurrent must be from 1"):
        run(f"key set {key} --max-concurrent 0")


def test_routing_rules_are_logged_and_upstream_keys_are_not(admin, tmp_path):
    (tmp_path / "one").write_text("first\r\n", encoding="utf-8-sig")
    (tmp_path / "two").write_text("second")
    keys = f"--upstream-key-file {tmp_path}/one --upstream-key-file {tmp_path}/two"
    run(f"fleet add far --url http://127.0.0.1:1/v1 --url http://127.0.0.1:2/v1 --task embed {keys}")
    assert list(Fleet.objects.get().upstream_keys.values()) == ["first", "second"]
    run("fleet set far --policy round-robin --max-wait 1.5s --no-upstream-key")
    fleet = Fleet.objects.get()
    assert (fleet.upstream_keys, fleet.configuration.content["changed"]) == ({}, ["policy", "max_wait_s"])
    rules = routing_table_of(fleet, [], fleet.decision_in_force(), 1).config
    assert rules == RoutingConfig(policy=RoutingPolicy.ROUND_ROBIN, max_wait_s=1.5, max_slots=4096)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--stall 1ms", "--stall goes from"),
        ("--queue-limit -1", "--queue-limit"),
        ("--upstream-key-file -", "alone"),
    ],
)
def test_a_bad_routing_choice_changes_nothing(fleet, monkeypatch, flags, cause):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"key\r\nX-Other: header")))
    with pytest.raises(Refusal, match=cause):
        run(f"fleet set chat --slots 3 {flags}")
    assert Fleet.objects.get().slots == fleet.slots


def test_status_has_its_promised_fields(fleet, redis):
    fleet.replicas.create(id="r", state="ready", pid=77)
    [status] = json.loads(run("status"))["fleets"]
    assert status.items() >= {"name": "chat", "queued": 0}.items()
    assert status["replicas"][0].items() >= {"id": "r", "state": "ready", "pid": 77, "in_flight": 0}.items()


def test_durations():
    assert [duration(text) for text in ("500ms", "90s", "1.5h", "7d")] == [
        timedelta(seconds=s) for s in (0.5, 90, 5400, 604800)
    ]
    for text in ("7", "0s", "-1d", "1w", "999999999d"):
        with pytest.raises(ArgumentTypeError):
            duration(text)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--kv-cache 1GiB", "only for the built-in engine"), ("--trust-remote-code", "only goes with --model")],
)
def test_the_built_in_engines_settings_are_refused_for_another_server(admin, flag, cause):
    with pytest.raises(Refusal, match=cause):
        run(f"fleet add far --url http://127.0.0.1:1/v1 {flag}")
