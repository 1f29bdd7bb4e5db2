"""Which replicas to add, and which to drain."""

from datetime import timedelta

from django.db.models import Max
from django.utils import timezone
from redis import Redis

from fleetops.fleets.models import Fleet, Replica
from serving.orders import State
from serving.router import rotation

MAX_STARTING = 8
MAX_BACK_OFF_S = 60
# Those that serve nobody go first.
REMOVAL_ORDER = [State.STARTING, State.EJECTED, State.READY]


def resize(redis: Redis, fleet: Fleet) -> None:
    decision = fleet.decision_in_force()
    live = list(fleet.replicas.live())
    counted = [replica for replica in live if replica.state != State.DRAINING]
    if fleet.urls:
        # Only the router counts their slots, so they need no restart.
        fleet.replicas.live().exclude(slots=fleet.slots).update(slots=fleet.slots)
    # Launched replicas with other settings are replaced one at a time, new before old.
    settings = (fleet.slots, fleet.kv_cache_bytes)
    outdated = [each for each in counted if not fleet.urls and (each.slots, each.kv_cache_bytes) != settings]
    missing = decision.floor + bool(outdated and decision.floor) - len(counted)
    if missing < 0:
        for replica in _most_dispensable_first(redis, counted)[:-missing]:
            replica.move_to(State.DRAINING, f"Entry {decision.entry_id} made the fleet smaller.")
    elif missing and fleet.urls:
        for url in _spare_urls(fleet, live)[:missing]:
            fleet.replicas.create(url=url, slots=fleet.slots)
    elif missing:
        starting = sum(replica.state == State.STARTING for replica in counted)
        for _ in range(min(missing, _allowed_starting(fleet) - starting)):
            fleet.replicas.create(slots=fleet.slots, kv_cache_bytes=fleet.kv_cache_bytes)
    elif outdated and all(replica.state == State.READY for replica in counted if replica not in outdated):
        reason = f"Entry {fleet.configuration_id} changed the fleet's slots or KV cache."
        _most_dispensable_first(redis, outdated)[0].move_to(State.DRAINING, reason)


def _most_dispensable_first(redis: Redis, replicas: list[Replica]) -> list[Replica]:
    in_flight = rotation.in_flight(redis, [replica.id for replica in replicas])
    return sorted(replicas, key=lambda each: (REMOVAL_ORDER.index(State(each.state)), in_flight[each.id]))


def _spare_urls(fleet: Fleet, live: list[Replica]) -> list[str]:
    """The server that failed most recently comes last."""
    taken = {replica.url for replica in live}
    failures = fleet.replicas.filter(failed=True).values_list("url").annotate(Max("stopped_at"))
    failed_at = dict(failures)
    return sorted(
        (url for url in fleet.urls if url not in taken), key=lambda url: failed_at.get(url, fleet.created_at)
    )


def _allowed_starting(fleet: Fleet) -> int:
    """After failed starts, one at a time and ever more slowly, until one succeeds."""
    last_success = fleet.replicas.aggregate(at=Max("ready_at"))["at"] or fleet.created_at
    failures = fleet.replicas.filter(failed=True, ready_at=None, stopped_at__gt=last_success)
    last_failure = failures.aggregate(at=Max("stopped_at"))["at"]
    if last_failure is None:
        return MAX_STARTING
    back_off = timedelta(seconds=min(MAX_BACK_OFF_S, 2 ** min(failures.count(), 10)))
    return 1 if timezone.now() >= last_failure + back_off else 0
