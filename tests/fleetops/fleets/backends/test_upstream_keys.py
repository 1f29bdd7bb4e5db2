"""Each listed server is sent its own key for as long as it is in use."""

import json

import pytest

from fleetops.fleets.backends.options import BackendOptions
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.controller.reconcile import reconcile
from fleetops.fleets.lifecycle import add_fleet, remove_fleet
from fleetops.fleets.models import Fleet, Replica
from fleetops.fleets.proposals import Proposal
from fleetops.record.models import Entry
from serving.protocol import redis_keys
from tests.support.commands import run
from tests.support.fleets import alerts, published, states

A, B, C = (f"http://127.0.0.1:{port}/v1" for port in (1, 2, 3))


@pytest.fixture
def serving(local_node, admin, stand_in, until):
    """A fleet, and its one server, which demands a key."""
    old = stand_in(key="old-secret", models=["paced", "other"])
    fleet = add_fleet(
        admin,
        "chat",
        Proposal(1, "Why"),
        urls=[old.url],
        upstream_keys=["old-secret"],
        upstream_model="paced",
    )
    until(lambda: states(fleet) == ["ready"])
    return fleet, old


def sent(redis, fleet):
    return {target.url: target.key for target in published(redis, fleet).targets}


def stored(redis):
    return json.dumps([*Fleet.objects.values(), *Replica.objects.values()], default=str) + str(
        redis.hgetall(redis_keys.ROUTING_TABLES)
    )


def test_a_replaced_server_keeps_its_key_until_it_has_drained(serving, admin, stand_in, until, redis):
    (fleet, old), new = serving, stand_in(key="new-secret", status=503)
    redis.hset(redis_keys.COUNTS, f"held {fleet.replicas.get().id}", 1)
    configure(
        admin, fleet, FleetSettings(), backend=BackendOptions(urls=[new.url]), upstream_keys=["new-secret"]
    )
    until(lambda: states(fleet) == ["ready", "starting"])
    assert sent(redis, fleet) == {old.url: "old-secret"}
    new.tell(status=200)
    until(lambda: states(fleet) == ["draining", "ready"])
    assert sent(redis, fleet) == {new.url: "new-secret"}
    assert published(redis, fleet).upstream_keys[old.url] == "old-secret"
    redis.delete(redis_keys.COUNTS)
    until(lambda: "old-secret" not in stored(redis))


def test_listing_a_server_again_while_it_serves_restores_its_key(serving, admin, until):
    fleet, old = serving
    configure(admin, fleet, FleetSettings(), backend=BackendOptions(urls=[A]), upstream_keys=["new-secret"])
    until(lambda: states(fleet) == ["ready", "starting"])
    configure(admin, fleet, FleetSettings(), backend=BackendOptions(urls=[old.url]))
    assert fleet.upstream_keys == {old.url: "old-secret"}


@pytest.mark.slow
@pytest.mark.parametrize("server", ["the same", "another"])
def test_an_update_that_is_undone_restores_the_key(serving, admin, stand_in, until, redis, server):
    fleet, old = serving
    url = old.url if server == "the same" else stand_in(key="another").url
    source = BackendOptions(urls=[url], upstream_model="other")
    configure(admin, fleet, FleetSettings(), backend=source, upstream_keys=["wrong-secret"])

    def is_undone():
        assert sent(redis, fleet) == {old.url: "old-secret"}
        return "rolled back" in alerts(fleet)

    until(is_undone)
    assert fleet.upstream_keys == {old.url: "old-secret"}
    until(lambda: "wrong-secret" not in stored(redis))


def test_a_key_that_is_changed_during_an_update_outlasts_its_undoing(serving, admin, redis):
    fleet, old = serving
    configure(admin, fleet, FleetSettings(), backend=BackendOptions(upstream_model="other"))
    assert configure(admin, fleet, FleetSettings(), upstream_keys=["rotated"]) is None
    reconcile(redis)
    assert fleet.known_good().upstream_keys == sent(redis, fleet) == {old.url: "rotated"}


def test_a_removed_fleets_key_is_deleted_once_its_server_has_drained(serving, admin, until, redis):
    fleet, old = serving
    redis.hset(redis_keys.COUNTS, f"held {fleet.replicas.get().id}", 1)
    remove_fleet(admin, fleet, "Done.")
    reconcile(redis)
    assert published(redis, fleet).upstream_keys == {old.url: "old-secret"}
    redis.delete(redis_keys.COUNTS)
    until(lambda: "old-secret" not in stored(redis))


@pytest.mark.parametrize(
    ("keys", "expected", "said"),
    [
        (["shared"], {B: "shared", C: "shared"}, f"{C} is sent a key that the fleet already had."),
        (["a", "b"], {B: "b"}, f"{C} is sent no key."),
        ([], {}, "Entry"),
    ],
)
def test_a_new_server_gets_only_a_shared_key(admin, keys, expected, said):
    add_fleet(admin, "chat", Proposal(1, "Why"), urls=[A, B], upstream_keys=keys)
    assert said in run(f"fleet set chat --url {B} --url {C}")
    assert Fleet.objects.get().upstream_keys == expected


def test_the_same_servers_can_be_named_to_give_each_its_key(admin, tmp_path):
    add_fleet(admin, "chat", Proposal(1, "Why"), urls=[A])
    entries = Entry.objects.count()
    (tmp_path / "key").write_text("secret\n")
    run(f"fleet set chat --url {A} --upstream-key-file {tmp_path}/key")
    assert (Fleet.objects.get().upstream_keys, Entry.objects.count()) == ({A: "secret"}, entries)
