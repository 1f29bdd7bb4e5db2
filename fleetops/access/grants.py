"""Granting scopes to users and groups, and revoking them."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

from django.contrib.auth.models import Group
from django.db import transaction
from django.db.models import QuerySet

from fleetops.access import audit
from fleetops.access.groups import group_named
from fleetops.access.models import Event, Grant, User
from fleetops.access.permissions import ADMINISTER, Actor, require
from fleetops.access.users import any_user_named
from fleetops.errors import Refusal

Grantee = User | Group


def grantee_named(name: str) -> Grantee:
    return group_named(name) if name.startswith("@") else any_user_named(name)


def grants_of(grantee: Grantee) -> QuerySet[Grant]:
    return Grant.objects.filter(**_grantee_filter(grantee)).order_by("scope", "fleet_id")


@transaction.atomic
def grant(
    actor: Actor, grantee: Grantee, scope: str, fleet_id: str = "", expires_at: datetime | None = None
) -> str:
    """Creates or extends a grant, and never shortens one. Returns notes to append to the confirmation."""
    require(actor, ADMINISTER)
    existing, is_new = Grant.objects.select_for_update().get_or_create(
        **_grantee_filter(grantee), scope=scope, fleet_id=fleet_id, defaults={"expires_at": expires_at}
    )
    if _outlasts(existing, expires_at):
        expiry = audit.describe_expiry(existing.expires_at) or " with no expiry"
        raise Refusal(
            f"{grantee} already has '{scope}' there{expiry}. "
            "Nothing was changed. To shorten that grant, revoke it first."
        )
    extension = ""
    if not is_new and not existing.expired and existing.expires_at != expires_at:
        extension = f" That extends a grant that was valid{audit.describe_expiry(existing.expires_at)}."
    existing.expires_at = expires_at
    existing.save(update_fields=["expires_at"])
    text = f"Granted {scope} to {_display_name(grantee)}{audit.describe_expiry(expires_at)}"
    _audit(actor, text, fleet_id, extension)
    return extension + _access_after_expiry(grantee, existing)


@transaction.atomic
def revoke(actor: Actor, grantee: Grantee, scope: str, fleet_id: str = "") -> None:
    """Revokes a scope on one fleet, or on all. Refuses if another grant would still give the scope there."""
    require(actor, ADMINISTER)
    if isinstance(grantee, User):
        _require_direct_grant(grantee, scope, fleet_id)
    grants = grants_of(grantee).filter(scope=scope)
    if fleet_id and grants.filter(fleet_id="").exists():
        raise Refusal(f"{grantee} has '{scope}' on every fleet. Revoke that, then grant it fleet by fleet.")
    if not (revoked := grants.filter(fleet_id=fleet_id) if fleet_id else grants):
        raise Refusal(f"{grantee} has no such grant of '{scope}'. See `user list` and `group list`.")
    for each in revoked:
        delete_grant(actor, each)


@transaction.atomic
def delete_grant(actor: Actor, revoked: Grant) -> None:
    """Deletes one grant, even if other grants give the same scope."""
    require(actor, ADMINISTER)
    grantee = _display_name(revoked.user or revoked.group)
    _audit(actor, f"Revoked {revoked.scope} from {grantee}", revoked.fleet_id)
    revoked.delete()


def describe_grants(grants: Iterable[Grant], fleet_names: Mapping[str, str]) -> list[str]:
    return [
        each.scope
        + (f" on {fleet_names[each.fleet_id]}" if each.fleet_id else "")
        + audit.describe_expiry(each.expires_at)
        for each in grants
        if not each.expired
    ]


def _outlasts(each: Grant, time: datetime | None) -> bool:
    return time is not None and (each.expires_at is None or each.expires_at > time)


def _access_after_expiry(grantee: Grantee, granted: Grant) -> str:
    """Returns a warning if the grantee will still have the scope after this grant expires."""
    if granted.expires_at and isinstance(grantee, User) and grantee.is_superuser:
        return " They keep it after that, as an admin."
    for each in grantee.all_grants() if isinstance(grantee, User) else grants_of(grantee):
        covers = each.scope == granted.scope and each.fleet_id in ("", granted.fleet_id)
        if covers and _outlasts(each, granted.expires_at):
            if each.group_id != granted.group_id:
                return f" They keep it after that, through the group {each.group}."
            return " They keep it after that, through a grant on every fleet."
    return ""


def _require_direct_grant(user: User, scope: str, fleet_id: str) -> None:
    if user.is_superuser:
        raise Refusal(f"{user} is an admin, and so has every scope without a grant.")
    for each in user.all_grants():
        overlaps = not fleet_id or each.fleet_id in ("", fleet_id)
        if each.group and each.scope == scope and overlaps and not each.expired:
            raise Refusal(
                f"{user} has '{scope}' through the group {each.group}. "
                f"Remove them from the group first, or revoke it from @{each.group}."
            )


def _grantee_filter(grantee: Grantee) -> dict[str, Any]:
    return {"user" if isinstance(grantee, User) else "group": grantee}


def _display_name(grantee: Grantee | None) -> str:
    return f"the group {grantee}" if isinstance(grantee, Group) else str(grantee)


def _audit(actor: Actor, text: str, fleet_id: str, more: str = "") -> None:
    audit.log_event(
        actor, Event.Topic.GRANT, text + ("." if fleet_id else ", on every fleet.") + more, fleet_id
    )
