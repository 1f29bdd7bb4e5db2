"""API keys. Only a key's first characters and its hash are stored."""

import secrets
from collections.abc import Iterable, Mapping

from django.utils import timezone

from fleetops.access.models import ApiKey, User
from fleetops.access.permissions import ADMINISTER, Actor, require
from fleetops.errors import Refusal
from serving.router.callers import key_digest

KEY_PATTERN = "fo_[0-9a-f]{10}_[0-9a-f]{64}"
ID_LENGTH = len("fo_") + 10
MAX_LIMIT = 10**12

# By their names in ApiKey.LIMITS. None lifts one.
Limits = Mapping[str, int | None]


def create_key(
    actor: Actor, owner: User, scopes: Iterable[str], fleet_id: str = "", limits: Limits | None = None
) -> str:
    _require_owner_or_admin(actor, owner)
    limits = _checked(limits or {})
    key = f"fo_{secrets.token_hex(5)}_{secrets.token_hex(32)}"
    ApiKey.objects.create(
        id=key[:ID_LENGTH],
        digest=key_digest(key),
        user=owner,
        scopes=sorted(set(scopes)),
        fleet_id=fleet_id,
        **limits,
    )
    return key


def limit_key(actor: Actor, key_or_id: str, limits: Limits) -> ApiKey:
    """Not for its owner, who could otherwise lift what an admin has set."""
    require(actor, ADMINISTER)
    key = _key_named(key_or_id)
    if key.revoked_at:
        raise Refusal(f"The key {key} is revoked.")
    if not limits:
        raise Refusal("That changes nothing. `key set --help` lists the limits.")
    ApiKey.objects.filter(id=key.id).update(**_checked(limits))
    key.refresh_from_db()
    return key


def revoke_key(actor: Actor, key_or_id: str) -> ApiKey:
    key = _key_named(key_or_id)
    _require_owner_or_admin(actor, key.user)
    key.revoked_at = key.revoked_at or timezone.now()
    key.save()
    return key


def live_key(digest: str) -> ApiKey | None:
    return ApiKey.objects.select_related("user").filter(digest=digest, revoked_at=None).first()


def _key_named(key_or_id: str) -> ApiKey:
    key_id = key_or_id.strip()[:ID_LENGTH]
    if (key := ApiKey.objects.filter(id=key_id).first()) is None:
        raise Refusal(f"There is no key {key_id!r}. See `key list`.")
    return key


def _checked(limits: Limits) -> Limits:
    for name, limit in limits.items():
        if limit is not None and not 1 <= limit <= MAX_LIMIT:
            raise Refusal(
                f"--{name.replace('_', '-')} goes from 1 to {MAX_LIMIT:,}, or is `none`; not {limit}."
            )
    return limits


def _require_owner_or_admin(actor: Actor, owner: User) -> None:
    if actor != owner:
        require(actor, ADMINISTER)
