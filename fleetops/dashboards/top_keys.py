"""The keys that load a fleet most at this moment."""

from dataclasses import dataclass

from django.conf import settings
from django.utils import timezone
from redis import RedisError

from fleetops.access.models import ApiKey, Restraint
from fleetops.fleets.models import Fleet
from serving.protocol.redis_clients import connect
from serving.router.metrics import key_activity
from serving.router.metrics.key_activity import WINDOW_S, KeyActivity

KEYS_SHOWN = 5


@dataclass(frozen=True)
class HeavyKey:
    key: ApiKey
    now: KeyActivity
    restraint: Restraint | None

    @property
    def arrivals_a_minute(self) -> float:
        return 60 * self.now.arrived / WINDOW_S

    @property
    def limited_a_minute(self) -> float:
        return 60 * self.now.limited / WINDOW_S


def heaviest_keys(fleet: Fleet, most: int | None = KEYS_SHOWN) -> list[HeavyKey]:
    """By requests queued, then by arrivals that their limits let through. Empty while Redis is away."""
    try:
        found = key_activity.of_keys(connect(settings.REDIS_URL), fleet.id)
    except RedisError:
        return []

    def rank(key_id: str) -> tuple[int, int, int, str]:
        own = found[key_id]
        return -own.queued, own.limited - own.arrived, -own.in_flight, key_id

    ranked = sorted(found, key=rank)[:most]
    keys = ApiKey.objects.select_related("user").in_bulk(ranked)
    in_force = Restraint.objects.filter(fleet_id=fleet.id, key__in=ranked, until__gt=timezone.now())
    restraints = {each.key_id: each for each in in_force}
    return [HeavyKey(keys[each], found[each], restraints.get(each)) for each in ranked if each in keys]
