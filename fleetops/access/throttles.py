"""Throttling or pausing an API key. A throttle covers one fleet, since an operator's grant may too."""

from datetime import timedelta

from django.db import transaction
from django.utils import timezone

from fleetops.access import audit
from fleetops.access.keys import MAX_LIMIT, find_key, key_id_of
from fleetops.access.models import ApiKey, Event, KeyThrottle, Scope
from fleetops.access.permissions import Actor, permitted_fleets, require
from fleetops.errors import Refusal

MAX_PERIOD = timedelta(days=30)


def key_for_fleet(fleet_id: str, key_or_id: str) -> ApiKey | None:
    """Finds a key that may call the fleet. Another fleet's key is treated as unknown."""
    key = find_key(key_or_id)
    return key if key and fleet_id in permitted_fleets(key, Scope.INFER) else None


@transaction.atomic
def throttle_key(
    actor: Actor, key_or_id: str, fleet_id: str, period: timedelta, requests_per_minute: int | None = None
) -> KeyThrottle:
    """Throttles a key for a period or, given no rate, pauses it."""
    key = _key_to_operate(actor, key_or_id, fleet_id)
    if period > MAX_PERIOD:
        raise Refusal(
            f"A throttle or pause can last up to {MAX_PERIOD.days} days. To block the key permanently, "
            "revoke it."
        )
    if requests_per_minute is not None and not 1 <= requests_per_minute <= MAX_LIMIT:
        raise Refusal(f"A throttle must allow from 1 to {MAX_LIMIT:,} requests a minute.")
    fields = {"requests_per_minute": requests_per_minute or 0, "until": timezone.now() + period}
    throttle, _ = key.throttles.update_or_create(fleet_id=fleet_id, defaults=fields)
    audit.log_event(actor, Event.Topic.OPERATION, f"The key {key} of {key.user} is {throttle}.", fleet_id)
    return throttle


@transaction.atomic
def resume_key(actor: Actor, key_or_id: str, fleet_id: str) -> ApiKey:
    key = _key_to_operate(actor, key_or_id, fleet_id)
    if not key.throttles.filter(fleet_id=fleet_id, until__gt=timezone.now()).delete()[0]:
        raise Refusal(f"The key {key} is neither throttled nor paused on this fleet.")
    # The owner's new keys would otherwise inherit the throttles of their revoked keys.
    KeyThrottle.objects.filter(fleet_id=fleet_id, key__user=key.user, key__revoked_at__isnull=False).delete()
    audit.log_event(actor, Event.Topic.OPERATION, f"Resumed the key {key} of {key.user}.", fleet_id)
    return key


def _key_to_operate(actor: Actor, key_or_id: str, fleet_id: str) -> ApiKey:
    require(actor, Scope.OPERATE, fleet_id)
    if (key := key_for_fleet(fleet_id, key_or_id)) is None:
        raise Refusal(f"There is no key {key_id_of(key_or_id)!r} that may call this fleet.")
    return key
