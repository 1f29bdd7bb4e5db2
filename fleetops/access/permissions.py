"""The permission check that pages, commands and the router all use."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from django.contrib.auth.models import AnonymousUser
from django.utils import timezone

from fleetops.access.models import ApiKey, User
from fleetops.errors import Refusal

Actor = User | ApiKey | AnonymousUser

# The permission to manage users and fleets. It cannot be granted or put on a key, so only admins have it.
ADMINISTER = "administer"


class Denied(Refusal):
    """The actor lacks a permission."""


class NotAuthenticated(Denied):
    """The request has no login and no valid API key."""


@dataclass(frozen=True)
class FleetScope:
    """The fleets on which an actor has a scope. Falsy if there are none."""

    everywhere: bool = False
    fleet_ids: frozenset[str] = frozenset()

    @staticmethod
    def granted(grants: Iterable[tuple[str, datetime | None]], now: datetime) -> "FleetScope":
        """From each grant's fleet, which is empty for all of them, and its expiry."""
        fleet_ids = frozenset(fleet_id for fleet_id, end in grants if end is None or end > now)
        return FleetScope(everywhere="" in fleet_ids, fleet_ids=fleet_ids)

    def limited_to(self, fleet_id: str) -> "FleetScope":
        """What is left for a key of one fleet. An empty id is no limit."""
        return FleetScope(fleet_ids=frozenset([fleet_id] if fleet_id in self else [])) if fleet_id else self

    def __contains__(self, fleet_id: str) -> bool:
        return self.everywhere or fleet_id in self.fleet_ids

    def __bool__(self) -> bool:
        return self.everywhere or bool(self.fleet_ids)


def permitted_fleets(actor: Actor, scope: str) -> FleetScope:
    if isinstance(actor, ApiKey):
        return _permitted_fleets_of_key(actor, scope)
    if not isinstance(actor, User) or not actor.is_active:
        return FleetScope()
    if actor.is_superuser:
        return FleetScope(everywhere=True)
    grants = ((each.fleet_id, each.expires_at) for each in actor.all_grants() if each.scope == scope)
    return FleetScope.granted(grants, timezone.now())


def require(actor: Actor, scope: str, fleet_id: str | None = None) -> FleetScope:
    """Raises Denied unless the actor has the scope on the fleet or, given no fleet, on at least one."""
    permitted = permitted_fleets(actor, scope)
    if permitted and (fleet_id is None or fleet_id in permitted):
        return permitted
    if scope == ADMINISTER:
        raise Denied(f"Only an admin may do this, and {actor} is not one.")
    where = " on this fleet" if fleet_id else ""
    raise Denied(f"{actor} does not have the scope '{scope}'{where}. An admin can grant it.")


def require_everywhere(actor: Actor, scope: str) -> None:
    if not require(actor, scope).everywhere:
        raise Denied(f"A node serves every fleet, so this needs the scope '{scope}' on all of them.")


def require_self_or_admin(actor: Actor, user: User) -> None:
    if actor != user:
        require(actor, ADMINISTER)


def author_of(actor: Actor) -> User:
    """The user in whose name the actor writes: for an API key, its owner."""
    if isinstance(actor, AnonymousUser):
        raise NotAuthenticated("Authentication is required. Log in, or send an API key.")
    return actor.user if isinstance(actor, ApiKey) else actor


def _permitted_fleets_of_key(key: ApiKey, scope: str) -> FleetScope:
    """A key never has more permissions than its owner has now."""
    if key.revoked_at or key.expired or scope not in key.scopes:
        return FleetScope()
    return permitted_fleets(key.user, scope).limited_to(key.fleet_id)
