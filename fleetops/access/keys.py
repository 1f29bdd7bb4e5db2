"""API keys. Only a key's first characters and its hash are stored."""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import Max, Min, Q
from django.http import HttpRequest
from django.utils import timezone

from fleetops.access import audit
from fleetops.access.models import ApiKey, Event, Restraint, User
from fleetops.access.permissions import ADMINISTER, Actor, Unidentified, reach, require, require_self_or_admin
from fleetops.errors import Refusal
from serving.router.auth import NO_SUCH_KEY, key_digest

KEY_PATTERN = "fo_[0-9a-f]{10}_[0-9a-f]{64}"
ID_LENGTH = len("fo_") + 10
MAX_LIMIT = 10**12
MAX_LABEL_LENGTH = 100
MAX_OWN_KEYS = 100
# So that a busy key costs few writes.
LAST_USED_RESOLUTION = timedelta(minutes=1)

# By their names in ApiKey.LIMITS. None lifts one.
Limits = Mapping[str, int | None]


@transaction.atomic
def create_key(
    actor: Actor,
    owner: User,
    scopes: Iterable[str],
    fleet_id: str = "",
    limits: Limits | None = None,
    *,
    label: str = "",
    expires_at: datetime | None = None,
) -> str:
    require_self_or_admin(actor, owner)
    if not owner.is_active:
        raise Refusal(f"Cannot create a key: {owner} is disabled. Enable the user first.")
    if len(label := label.strip()) > MAX_LABEL_LENGTH or not label.isprintable():
        raise Refusal(f"A key's label must be one line of up to {MAX_LABEL_LENGTH} characters.")
    limits, restraints = _validate_limits(limits or {}), list[tuple[str, int, datetime]]()
    if not reach(actor, ADMINISTER):
        if owner.keys.filter(revoked_at=None).count() >= MAX_OWN_KEYS:
            raise Refusal(f"{owner} has {MAX_OWN_KEYS} keys. Revoke one first, or ask an admin.")
        # Or a new key would be a way around what an admin or an operator has set.
        limits = _inherit_limits(owner, limits)
        in_force = Restraint.objects.filter(key__user=owner, until__gt=timezone.now())
        restraints = [*in_force.values_list("fleet_id").annotate(Min("requests_per_minute"), Max("until"))]
    key = f"fo_{secrets.token_hex(5)}_{secrets.token_hex(32)}"
    made = ApiKey.objects.create(
        id=key[:ID_LENGTH],
        digest=key_digest(key),
        user=owner,
        scopes=sorted(set(scopes)),
        fleet_id=fleet_id,
        label=label,
        expires_at=expires_at,
        **limits,
    )
    for restrained_on, rate, until in restraints:
        made.restraints.create(fleet_id=restrained_on, requests_per_minute=rate, until=until)
    terms = f"{', '.join(made.scopes)}{audit.until(expires_at)}{_describe_limits(limits)}"
    audit.note(actor, Event.Topic.KEY, f"Created the key {made} of {owner}: {terms}.", fleet_id)
    return key


@transaction.atomic
def limit_key(actor: Actor, key_or_id: str, limits: Limits) -> ApiKey:
    """Not for its owner, who could otherwise lift what an admin has set."""
    require(actor, ADMINISTER)
    key = _key_named(key_or_id)
    if key.revoked_at:
        raise Refusal(f"The key {key} is revoked.")
    if not limits:
        raise Refusal("No limit was given, so nothing was changed. See `key set --help`.")
    ApiKey.objects.filter(id=key.id).update(**_validate_limits(limits))
    key.refresh_from_db()
    audit.note(
        actor,
        Event.Topic.KEY,
        f"Changed the key {key} of {key.user}{_describe_limits(limits)}.",
        key.fleet_id,
    )
    return key


@transaction.atomic
def revoke_key(actor: Actor, key_or_id: str) -> ApiKey:
    key = _key_named(key_or_id)
    require_self_or_admin(actor, key.user)
    if not key.revoked_at:
        key.revoked_at = timezone.now()
        key.save(update_fields=["revoked_at"])
        audit.note(actor, Event.Topic.KEY, f"Revoked the key {key} of {key.user}.", key.fleet_id)
    return key


def live_key(digest: str) -> ApiKey | None:
    keys = ApiKey.objects.select_related("user").filter(digest=digest, revoked_at=None, user__is_active=True)
    return keys.exclude(expires_at__lte=timezone.now()).first()


def note_use(key_ids: Collection[str]) -> None:
    now = timezone.now()
    unnoted = Q(last_used_at=None) | Q(last_used_at__lt=now - LAST_USED_RESOLUTION)
    # Read first, since on SQLite even an update of nothing waits for other writers.
    if (keys := ApiKey.objects.filter(unnoted, id__in=key_ids)).exists():
        keys.update(last_used_at=now)


def key_id_of(key_or_id: str) -> str:
    """The part that may be shown."""
    return key_or_id.strip()[:ID_LENGTH]


def find_key(key_or_id: str) -> ApiKey | None:
    key_id = key_id_of(key_or_id)
    return ApiKey.objects.filter(id=key_id).first() if key_id.isprintable() else None


def _key_named(key_or_id: str) -> ApiKey:
    if (key := find_key(key_or_id)) is None:
        raise Refusal(f"There is no key {key_id_of(key_or_id)!r}. See `key list`.")
    return key


def _validate_limits(limits: Limits) -> Limits:
    for name, limit in limits.items():
        if limit is not None and not 1 <= limit <= MAX_LIMIT:
            raise Refusal(
                f"--{name.replace('_', '-')} must be from 1 to {MAX_LIMIT:,} or `none`, not {limit}."
            )
    return limits


def _inherit_limits(owner: User, asked: Limits) -> Limits:
    """Than the owner's keys in use, or their latest."""
    keys = [*owner.keys.filter(revoked_at=None), *owner.keys.order_by("-created_at")[:1]]
    known = {
        name: [*filter(None, [asked.get(name), *(getattr(key, name) for key in keys)])]
        for name in ApiKey.LIMITS
    }
    return {name: min(limits) for name, limits in known.items() if limits}


def _describe_limits(limits: Limits) -> str:
    return "".join(f"; {name.replace('_', ' ')} {limit or 'unlimited'}" for name, limit in limits.items())


def key_sent(request: HttpRequest) -> ApiKey | None:
    """One that is sent and is no good is refused, and never read as none."""
    if not (
        bearer := re.fullmatch(r"bearer\s+(.*)", request.headers.get("Authorization", ""), re.IGNORECASE)
    ):
        return None
    if (key := live_key(key_digest(bearer[1].strip()))) is None:
        raise Unidentified(NO_SUCH_KEY)
    note_use([key.id])
    return key
