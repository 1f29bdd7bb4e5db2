import json

import pytest

from fleetops.access.keys import ID_LENGTH
from fleetops.access.models import KeyThrottle, Scope
from fleetops.access.permissions import permitted_fleets
from fleetops.errors import Refusal
from tests.support.commands import run


def listed(line, name):
    return json.loads(run(f"{line} --json"))[name]


def test_a_group_is_granted_joined_and_audited(fleet, make_user):
    maria = make_user("maria")
    for line in ("group add crew", "grant @crew operate --fleet chat", "group join crew maria"):
        run(line)
    assert listed("group list", "groups") == [
        {"name": "crew", "members": ["maria"], "grants": ["operate on chat"]}
    ]
    assert fleet.id in permitted_fleets(maria, Scope.OPERATE)
    run("revoke @crew operate")
    assert not permitted_fleets(maria, Scope.OPERATE)
    [latest] = listed("audit crew --topic grant --last 1", "events")
    assert (latest["actor"], latest["fleet"]) == ("admin", "chat")
    assert latest["text"] == "Revoked operate from the group crew."
    with pytest.raises(Refusal, match="Only an admin"):
        run("audit --as maria")


def test_a_key_is_labelled_throttled_paused_and_ends_with_its_owner(fleet, make_user):
    make_user("maria", Scope.INFER)
    key_id = run("key create maria --scope infer --expires 1y --label 'The app'")[:ID_LENGTH]
    [key] = listed("key list", "keys")
    assert (key["label"], bool(key["expires"]), key["last_used"]) == ("The app", True, None)
    assert "5 requests a minute" in run(
        f"key throttle {key_id} --fleet chat --for 1h --requests-per-minute 5"
    )
    assert "paused until" in run(f"key pause {key_id} --fleet chat --for 1h")
    with pytest.raises(Refusal, match="'operate'"):
        run(f"key resume {key_id} --fleet chat --as maria")
    run(f"key resume {key_id} --fleet chat")
    assert not KeyThrottle.objects.exists()
    run("user disable maria")
    assert (listed("key list", "keys"), listed("user list", "users")[1]["disabled"]) == ([], True)


def test_a_replica_is_ejected_for_a_time(fleet):
    first, _ = (fleet.replicas.create(state="ready") for _ in range(2))
    with pytest.raises(Refusal, match="up to a day"):
        run(f"replica eject {first} --for 2d")
    run(f"replica eject {first} --for 30m")
    run(f"replica return {first}")
    texts = [each["text"] for each in listed("audit --topic operation", "events")]
    assert [text.split()[0] for text in texts] == ["Let", "Ejected"]
