"""After a change of model, the old one's cold starts and service times are no longer used."""

import zlib
from datetime import timedelta

import msgspec
import pytest
from django.utils import timezone

from fleetops.fleets.backends.options import BackendOptions
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.controller.autoscaler import ASSUMED_START_S, Autoscaler
from fleetops.fleets.lifecycle import add_fleet
from fleetops.fleets.metrics.arrivals import ArrivalBlock
from fleetops.fleets.models import Fleet
from fleetops.fleets.proposals import Proposal
from fleetops.sizing.advice.fleet_inputs import inputs_for
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.traffic.store import store
from serving.policy.scaling import ScalerState
from serving.protocol import redis_keys
from serving.protocol.messages import ReplicaState
from serving.router.metrics.meter import RequestSample
from tests.support.traffic import midnight, rates


@pytest.fixture
def fleet(admin):
    return add_fleet(admin, "chat", Proposal(1, "Why"), command="small {port}")


def start(fleet, seconds):
    replica = fleet.add_replica(key="k", cold_start_s=seconds)
    replica.move_to(ReplicaState.READY)
    return replica


def change_model(admin, fleet):
    configure(admin, fleet, FleetSettings(), backend=BackendOptions(command="large {port}"))


def end_rollout(fleet):
    Fleet.objects.update(rollback_to=None)
    fleet.refresh_from_db()


def readings(redis, fleet):
    """The rule's inputs, as they are stored with its first change."""
    fleet.scalings.all().delete()
    Autoscaler(redis, [fleet.id]).size(fleet, list(fleet.replicas.live()), {})
    return fleet.scalings.get().readings


def test_cold_starts_are_those_of_the_model_that_would_be_started(admin, fleet, redis):
    for _ in range(3):
        start(fleet, 2)
    change_model(admin, fleet)
    assert readings(redis, fleet)["cold_start_s"] == 2
    end_rollout(fleet)
    assert readings(redis, fleet)["cold_start_s"] == ASSUMED_START_S
    start(fleet, 300)
    assert readings(redis, fleet)["cold_start_s"] == 300


def test_service_times_are_forgotten_when_the_old_model_has_left_and_not_for_new_slots(admin, fleet, redis):
    old = start(fleet, 2)
    redis.hset(
        redis_keys.SCALER_STATES, fleet.id, msgspec.json.encode(ScalerState(7, 49, 100, usual_arrivals=5))
    )
    assert readings(redis, fleet)["mean_service_s"] == 7
    configure(admin, fleet, FleetSettings(slots=3))
    assert readings(redis, fleet)["mean_service_s"] == 7
    change_model(admin, fleet)
    start(fleet, 300)
    end_rollout(fleet)
    assert readings(redis, fleet)["mean_service_s"] == 7
    old.move_to(ReplicaState.DRAINING)
    assert readings(redis, fleet)["mean_service_s"] == 0
    assert (
        msgspec.json.decode(redis.hget(redis_keys.SCALER_STATES, fleet.id), type=ScalerState).usual_arrivals
        == 5
    )


def test_after_redis_is_lost_only_the_new_models_requests_are_reloaded(admin, fleet, redis):
    old, now = start(fleet, 2), timezone.now()
    change_model(admin, fleet)
    end_rollout(fleet)
    old.move_to(ReplicaState.STOPPED)
    fleet.replicas.update(left_at=now - timedelta(seconds=60))
    services = [
        RequestSample(0, int(now.timestamp()) - ago_s, 1, 1, 1, ms, 1)
        for ago_s, ms in ((90, 1000), (30, 9000))
    ]
    packed = zlib.compress(msgspec.msgpack.encode(ArrivalBlock(services=services)))
    fleet.traffic.create(started_at=now - timedelta(seconds=120), packed=packed)
    assert readings(redis, fleet)["mean_service_s"] == 9


@pytest.mark.parametrize("observed", [False, True])
def test_advice_assumes_a_cold_start_rather_than_use_the_old_models(admin, fleet, make_observed, observed):
    if observed:
        fleet = make_observed()
    else:
        start(fleet, 3)
    store(fleet, rates([1] * 6, start=midnight(1), cold_start=3))
    assert set(inputs_for(fleet, AdviceOptions(), timezone.now()).fleet_model.cold_starts_s) == {3}
    if observed:
        configure(admin, fleet, FleetSettings(model_name="large"))
    else:
        change_model(admin, fleet)
    inputs = inputs_for(fleet, AdviceOptions(), timezone.now())
    assert "A cold start takes 70 s (--cold-start)." in inputs.assumptions
