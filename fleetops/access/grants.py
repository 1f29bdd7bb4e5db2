from datetime import datetime

from fleetops.access.models import Grant, User
from fleetops.access.permissions import ADMINISTER, Actor, require
from fleetops.errors import Refusal


def grant(
    actor: Actor, user: User, scope: str, fleet_id: str = "", expires_at: datetime | None = None
) -> None:
    require(actor, ADMINISTER)
    Grant.objects.update_or_create(
        user=user, scope=scope, fleet_id=fleet_id, defaults={"expires_at": expires_at}
    )


def revoke(actor: Actor, user: User, scope: str, fleet_id: str = "") -> None:
    """With no fleet, every grant of the scope goes."""
    require(actor, ADMINISTER)
    grants = user.grants.filter(scope=scope)
    if user.is_superuser:
        raise Refusal(f"{user} is an admin, and so holds every scope without a grant.")
    if fleet_id and grants.filter(fleet_id="").exists():
        raise Refusal(f"{user} holds '{scope}' on every fleet. Revoke that, then grant it fleet by fleet.")
    deleted, _ = (grants.filter(fleet_id=fleet_id) if fleet_id else grants).delete()
    if not deleted:
        raise Refusal(f"{user} has no such grant of '{scope}'. See `user list`.")
