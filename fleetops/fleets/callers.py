"""Tells the router, which knows no Django, what a key may do."""

from asgiref.sync import sync_to_async
from django.db import DatabaseError, connection
from django.db.models import OuterRef, Subquery

from fleetops.access.keys import live_key
from fleetops.access.models import Scope
from fleetops.access.permissions import reach
from fleetops.fleets.models import Decision, Fleet
from serving.router.callers import Caller, Route


@sync_to_async
def look_up_caller(digest: str) -> Caller | None:
    try:
        return _caller(digest)
    except DatabaseError:
        # No Django request ends here to drop a broken connection.
        connection.close()
        raise


def _caller(digest: str) -> Caller | None:
    key = live_key(digest)
    if key is None:
        return None
    held = reach(key, Scope.INFER)
    in_force = Decision.objects.filter(fleet=OuterRef("id")).order_by("-entry_id")
    fleets = Fleet.objects.live().values_list(
        "id", "name", "created_at", Subquery(in_force.values("ceiling")[:1])
    )
    routes = {
        name: Route(fleet_id, name, int(created_at.timestamp()), switched_off=ceiling == 0)
        for fleet_id, name, created_at, ceiling in fleets
        if fleet_id in held
    }
    return Caller(may_infer=bool(held), routes=routes)
