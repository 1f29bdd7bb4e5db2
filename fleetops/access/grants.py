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


def holder_named(name: str) -> Grantee:
    return group_named(name) if name.startswith("@") else any_user_named(name)


def grants_of(holder: Grantee) -> QuerySet[Grant]:
    return Grant.objects.filter(**_grantee_filter(holder)).order_by("scope", "fleet_id")


@transaction.atomic
def grant(
    actor: Actor, holder: Grantee, scope: str, fleet_id: str = "", expires_at: datetime | None = None
) -> str:
    """Never shortens a grant. Returns what else the admin should know, as sentences to append."""
    require(actor, ADMINISTER)
    held, is_new = Grant.objects.select_for_update().get_or_create(
        **_grantee_filter(holder), scope=scope, fleet_id=fleet_id, defaults={"expires_at": expires_at}
    )
    if _outlasts(held, expires_at):
        raise Refusal(
            f"{holder} already has '{scope}' there{audit.until(held.expires_at) or ' with no expiry'}. "
            "Nothing was changed. To shorten that grant, revoke it first."
        )
    extended = "" if is_new or held.expired or held.expires_at == expires_at else audit.until(held.expires_at)
    extension = f" That extends a grant that was valid{extended}." if extended else ""
    held.expires_at = expires_at
    held.save(update_fields=["expires_at"])
    _audit(actor, f"Granted {scope} to {_display_name(holder)}{audit.until(expires_at)}", fleet_id, extension)
    return extension + _access_after_expiry(holder, held)


@transaction.atomic
def revoke(actor: Actor, holder: Grantee, scope: str, fleet_id: str = "") -> None:
    """Afterwards the scope is not held there, or with no fleet, anywhere. Otherwise nothing changes."""
    require(actor, ADMINISTER)
    if isinstance(holder, User):
        _require_direct_grant(holder, scope, fleet_id)
    grants = grants_of(holder).filter(scope=scope)
    if fleet_id and grants.filter(fleet_id="").exists():
        raise Refusal(f"{holder} has '{scope}' on every fleet. Revoke that, then grant it fleet by fleet.")
    if not (going := grants.filter(fleet_id=fleet_id) if fleet_id else grants):
        raise Refusal(f"{holder} has no such grant of '{scope}'. See `user list` and `group list`.")
    for each in going:
        delete_grant(actor, each)


@transaction.atomic
def delete_grant(actor: Actor, going: Grant) -> None:
    """That one grant, whatever others give."""
    require(actor, ADMINISTER)
    _audit(actor, f"Revoked {going.scope} from {_display_name(going.user or going.group)}", going.fleet_id)
    going.delete()


def described(grants: Iterable[Grant], fleet_names: Mapping[str, str]) -> list[str]:
    return [
        each.scope
        + (f" on {fleet_names[each.fleet_id]}" if each.fleet_id else "")
        + audit.until(each.expires_at)
        for each in grants
        if not each.expired
    ]


def _outlasts(held: Grant, time: datetime | None) -> bool:
    return time is not None and (held.expires_at is None or held.expires_at > time)


def _access_after_expiry(holder: Grantee, given: Grant) -> str:
    """Says so if the grant's expiry will not end the holder's access."""
    if given.expires_at and isinstance(holder, User) and holder.is_superuser:
        return " They keep it after that, as an admin."
    for each in holder.all_grants() if isinstance(holder, User) else grants_of(holder):
        if (
            each.scope == given.scope
            and each.fleet_id in ("", given.fleet_id)
            and _outlasts(each, given.expires_at)
        ):
            source = (
                f"the group {each.group}" if each.group_id != given.group_id else "a grant on every fleet"
            )
            return f" They keep it after that, through {source}."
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


def _grantee_filter(holder: Grantee) -> dict[str, Any]:
    return {"user" if isinstance(holder, User) else "group": holder}


def _display_name(holder: Grantee | None) -> str:
    return f"the group {holder}" if isinstance(holder, Group) else str(holder)


def _audit(actor: Actor, text: str, fleet_id: str, more: str = "") -> None:
    audit.note(actor, Event.Topic.GRANT, text + ("." if fleet_id else ", on every fleet.") + more, fleet_id)
