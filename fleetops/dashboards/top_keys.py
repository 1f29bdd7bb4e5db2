"""Ranks the API keys by the load that they put on a fleet right now."""

from dataclasses import dataclass

from django.conf import settings
from django.utils import timezone
from redis import RedisError

from fleetops.access.models import ApiKey, KeyThrottle
from fleetops.fleets.models import Fleet
from serving.protocol.redis_clients import connect
from serving.router.metrics import key_activity
from serving.router.metrics.key_activity import WINDOW_S, KeyActivity

KEYS_SHOWN = 5


@dataclass(frozen=True)
class TopKey:
    key: ApiKey
    activity: KeyActivity
    throttle: KeyThrottle | None

    @property
    def arrivals_a_minute(self) -> float:
        return 60 * self.activity.arrived / WINDOW_S

    @property
    def limited_a_minute(self) -> float:
        return 60 * self.activity.limited / WINDOW_S


def top_keys(fleet: Fleet, limit: int | None = KEYS_SHOWN) -> list[TopKey]:
    """Ranks by requests queued, then by arrivals within the key's limits. Empty if Redis is unreachable."""
    try:
        activity = key_activity.of_keys(connect(settings.REDIS_URL), fleet.id)
    except RedisError:
        return []

    def rank(key_id: str) -> tuple[int, int, int, str]:
        own = activity[key_id]
        return -own.queued, own.limited - own.arrived, -own.in_flight, key_id

    ranked = sorted(activity, key=rank)[:limit]
    keys = ApiKey.objects.select_related("user").in_bulk(ranked)
    in_force = KeyThrottle.objects.filter(fleet_id=fleet.id, key__in=ranked, until__gt=timezone.now())
    throttles = {each.key_id: each for each in in_force}
    return [TopKey(keys[each], activity[each], throttles.get(each)) for each in ranked if each in keys]
