import pytest

from fleetops.errors import Refusal
from fleetops.fleets.backends.options import BackendOptions
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet, remove_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record.models import Body, Entry
from serving.weights import ModelError

ONE = Proposal(1, "Why")
URL = "http://127.0.0.1:1/v1"


def test_addresses_and_paths_stay_out_of_the_record(admin, fleet, tiny_model):
    local = add_fleet(admin, "local", ONE, model=str(tiny_model))
    add_fleet(admin, "far", ONE, urls=[URL], upstream_model="/srv/internal/model.gguf")
    published = b"".join(bytes(body.content) for body in Body.objects.all()).decode()
    assert not any(private in published for private in ("127.0.0.1", "internal", str(tiny_model.parent)))
    assert local.configuration.content["model"] == "tiny"


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("chat", {"urls": [URL]}, "already a fleet"),
        ("a/b", {"urls": [URL]}, "cannot name a fleet"),
        ("new", {"urls": [URL], "settings": FleetSettings(slots=0)}, "slots"),
        ("new", {"urls": ["127.0.0.1:1/v1"]}, "not a server's base URL"),
        ("new", {"urls": ["http://127.0.0.1:1"]}, "not a server's base URL"),
        ("new", {"urls": ["http://127.0.0.1:port/v1"]}, "not a server's base URL"),
        ("new", {"urls": ["http://me:secret@127.0.0.1/v1"]}, "password"),
        ("new", {"urls": [URL, URL + "/"]}, "listed twice"),
        ("new", {"model": "/no/such/folder"}, "not a folder"),
    ],
)
def test_a_bad_fleet_is_refused_and_logs_nothing(admin, fleet, name, options, cause):
    with pytest.raises((Refusal, ModelError), match=cause):
        add_fleet(admin, name, ONE, **options)
    assert Entry.objects.count() == 3


def test_each_change_is_a_configuration_that_later_decisions_cite(admin, fleet):
    first = fleet.configuration
    entry = configure(
        admin,
        fleet,
        FleetSettings(slots=32, device="H100", gpus=2, contact="ops@example.org"),
        "Bigger",
        BackendOptions(revision="v2"),
    )
    assert (
        entry.content.items() >= {"slots": 32, "device": "H100", "gpus": 2, "replaces": first.digest}.items()
    )
    assert entry.content["changed"] == ["revision", "device", "gpus", "slots", "contact"]
    assert decide(admin, fleet, ONE).entry.content["cites"] == [entry.seq]
    with pytest.raises(Refusal, match="changes nothing"):
        configure(admin, fleet, FleetSettings(slots=32))


def test_a_first_decision_can_be_signed(admin, register_key):
    key, strict = register_key(admin), FleetSettings(own_key_required=True)
    with pytest.raises(Refusal, match="--key"):
        add_fleet(admin, "new", ONE, urls=[URL], settings=strict)
    fleet = add_fleet(admin, "new", ONE, urls=[URL], settings=strict, sign=key.sign)
    assert fleet.decision_in_force().entry.body.signer == key.fingerprint()


def test_removal_is_a_decision_and_the_name_comes_back_with_a_new_id(admin, fleet, make_fleet):
    assert remove_fleet(admin, fleet, "Done.").entry.content["size"] == {"floor": 0, "ceiling": 0}
    with pytest.raises(Refusal, match="removed"):
        decide(admin, fleet, ONE)
    assert make_fleet("chat").id != fleet.id
