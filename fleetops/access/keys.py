"""API keys. Only a key's first characters and its hash are stored."""

import secrets
from collections.abc import Iterable

from django.utils import timezone

from fleetops.access.models import ApiKey, User
from fleetops.access.permissions import ADMINISTER, Actor, require
from fleetops.errors import Refusal
from serving.router.callers import key_digest

KEY_PATTERN = "fo_[0-9a-f]{10}_[0-9a-f]{64}"
ID_LENGTH = len("fo_") + 10


def create_key(actor: Actor, owner: User, scopes: Iterable[str], fleet_id: str = "") -> str:
    _require_owner_or_admin(actor, owner)
    key = f"fo_{secrets.token_hex(5)}_{secrets.token_hex(32)}"
    ApiKey.objects.create(
        id=key[:ID_LENGTH], digest=key_digest(key), user=owner, scopes=sorted(set(scopes)), fleet_id=fleet_id
    )
    return key


def revoke_key(actor: Actor, key_or_id: str) -> ApiKey:
    key_id = key_or_id.strip()[:ID_LENGTH]
    key = ApiKey.objects.filter(id=key_id).first()
    if key is None:
        raise Refusal(f"There is no key {key_id!r}. See `key list`.")
    _require_owner_or_admin(actor, key.user)
    key.revoked_at = key.revoked_at or timezone.now()
    key.save()
    return key


def live_key(digest: str) -> ApiKey | None:
    return ApiKey.objects.select_related("user").filter(digest=digest, revoked_at=None).first()


def _require_owner_or_admin(actor: Actor, owner: User) -> None:
    if actor != owner:
        require(actor, ADMINISTER)
