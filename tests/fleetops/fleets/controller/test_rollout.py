import pytest
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.fleets.backends.options import BackendOptions
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.controller.reconcile import reconcile
from fleetops.fleets.decisions import decide
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record.models import Entry
from fleetops.sizing.performance.config_changes import last_replica_change
from tests.support.dashboards import fleet_status
from tests.support.fleets import alerts, in_rotation, states
from tests.support.nvml import fake_gpus
from tests.support.stand_in import empty_model, paced_command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_node")]


@pytest.fixture
def rolls(until, redis):
    """Until the fleet runs only what it should, never with fewer than `least` in rotation."""

    def wait(fleet, count, least):
        def is_done():
            fleet.refresh_from_db()
            assert len(in_rotation(redis, fleet)) >= least
            running = list(fleet.replicas.live().values_list("state", "digest"))
            return not fleet.rollback_to and running == [("ready", fleet.replica_spec.digest)] * count

        until(is_done)

    return wait


def test_a_fleet_rolls_from_one_engine_to_the_next(launched, rolls, admin, stand_in, tmp_path):
    rolls(fleet := launched(2), 2, least=0)
    servers, other = [stand_in().url, stand_in().url], str(empty_model(tmp_path / "other"))
    for source in (
        BackendOptions(command=paced_command()),
        BackendOptions(urls=servers),
        BackendOptions(model=other),
    ):
        configure(admin, fleet, FleetSettings(), backend=source)
        rolls(fleet, 2, least=2)
    assert fleet.replicas.count() == 8
    assert not any("paced_replica" in str(entry.content) for entry in Entry.objects.all())


def test_new_files_in_the_same_folder_are_an_update(launched, rolls, admin):
    rolls(fleet := launched(1), 1, least=0)
    with pytest.raises(Refusal, match="changes nothing"):
        configure(admin, fleet, FleetSettings(), backend=BackendOptions(model=fleet.backend.model))
    with open(f"{fleet.backend.model}/config.json", "a") as config:  # noqa: PTH123
        config.write("\n")
    assert configure(
        admin, fleet, FleetSettings(), backend=BackendOptions(model=fleet.backend.model)
    ).content["changed"] == ["model"]
    rolls(fleet, 1, least=1)
    assert fleet.replicas.count() == 2


def test_a_change_that_cannot_start_is_rolled_back_and_the_old_spec_carries_the_load(
    launched, rolls, admin, tmp_path, client
):
    rolls(fleet := launched(1), 1, least=0)
    old, model = fleet.replicas.get(), fleet.backend.model
    configure(
        admin,
        fleet,
        FleetSettings(slots=3),
        backend=BackendOptions(model=str(empty_model(tmp_path / "broken"))),
    )
    decide(admin, fleet, Proposal(2, "More, meanwhile"))
    rolls(fleet, 2, least=1)
    assert (fleet.backend.model, fleet.stated_slots, fleet.replicas.live().first()) == (model, 8, old)
    assert "A rollout on chat is rolled back" in client.get("/").text
    assert "The weights are broken." in alerts(fleet)
    assert last_replica_change(fleet, timezone.now()) is None
    assert [each.log for each in fleet_status(fleet).failures] == ["The weights are broken."] * 2


def test_an_update_of_a_sleeping_fleet_is_tried_at_once(launched, rolls, admin, tmp_path, until):
    rolls(fleet := launched(1), 1, least=0)
    decide(admin, fleet, Proposal(0, "Off"))
    until(lambda: states(fleet) == [])
    decide(admin, fleet, Proposal(0, "Asleep", ceiling=2))
    configure(
        admin, fleet, FleetSettings(), backend=BackendOptions(model=str(empty_model(tmp_path / "broken")))
    )
    until(lambda: "rolled back" in alerts(fleet))


@pytest.mark.parametrize("works", [True, False])
def test_with_no_spare_device_an_update_waits_until_old_may_go_before_new(
    admin, rolls, until, monkeypatch, works
):
    fake_gpus(monkeypatch, 3)
    fleet = add_fleet(
        admin, "chat", Proposal(3, "Why"), command=paced_command(), settings=FleetSettings(gpus=1)
    )
    rolls(fleet, 3, least=0)
    configure(
        admin,
        fleet,
        FleetSettings(),
        backend=BackendOptions(command=paced_command(token_s=0) if works else "false {port}"),
    )
    until(lambda: "--roll old-first" in alerts(fleet))
    assert (states(fleet), fleet.replicas.count()) == (["ready"] * 3, 3)
    configure(admin, fleet, FleetSettings(roll="old-first"))
    rolls(fleet, 3, least=2)
    assert ("rolled back" in alerts(fleet), fleet.replicas.count()) == (not works, 6)


@pytest.mark.parametrize(("gpus", "taken"), [(2, 1), (1, 2)], ids=["a spare device", "it could never fit"])
def test_old_does_not_go_first_where_that_gains_nothing(admin, rolls, until, redis, monkeypatch, gpus, taken):
    fake_gpus(monkeypatch, gpus)
    choices = FleetSettings(gpus=1, roll="old-first")
    fleet = add_fleet(admin, "chat", Proposal(1, "Why"), command=paced_command(), settings=choices)
    rolls(fleet, 1, least=0)
    old = in_rotation(redis, fleet)
    configure(
        admin, fleet, FleetSettings(gpus=taken), backend=BackendOptions(command=paced_command(start_s=600))
    )
    until(lambda: "No node has room" in alerts(fleet) or states(fleet) == ["ready", "starting"])
    for _ in range(3):
        reconcile(redis)
    assert in_rotation(redis, fleet) == old


def test_a_listed_server_is_swapped_for_another_but_the_list_must_cover_the_decision(
    admin, stand_in, until, redis
):
    first, second, third = (stand_in().url for _ in range(3))
    fleet = add_fleet(admin, "chat", Proposal(2, "Why"), urls=[first, second])
    until(lambda: states(fleet) == ["ready"] * 2)
    with pytest.raises(Refusal, match="Decide on fewer first"):
        configure(admin, fleet, FleetSettings(), backend=BackendOptions(urls=[third]))
    configure(admin, fleet, FleetSettings(), backend=BackendOptions(urls=[first, third]))

    def swapped():
        assert len(in_rotation(redis, fleet)) == 2
        return [replica.url for replica in fleet.replicas.live()] == [first, third]

    until(swapped)
