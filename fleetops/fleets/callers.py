"""Tells the router, which knows no Django, what each key may do."""

from collections.abc import Mapping
from datetime import datetime
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DatabaseError, InterfaceError, connection
from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Now
from django.utils import timezone

from fleetops.access.models import ApiKey, Grant, Scope
from fleetops.access.permissions import Reach, reach
from fleetops.fleets.models import Decision, Fleet
from serving.router.callers import Caller, KeyLimits, Route


class KeyDirectory:
    """Asked several times a second, so it compares bare rows, and does more only when they change."""

    def __init__(self) -> None:
        self._rows: list[list[Any]] | None = None
        self._callers: dict[str, Caller] = {}
        self._keys = ApiKey.objects.filter(revoked_at=None).order_by("id")
        in_force = Decision.objects.filter(fleet=OuterRef("id")).in_force(Now())
        self._fleets = Fleet.objects.live().values_list(
            "id", "name", "created_at", "observed", Subquery(in_force.values("ceiling")[:1])
        )
        self._grants = Grant.objects.filter(scope=Scope.INFER).order_by("id")
        owners = ("user__is_active", "user__is_superuser")
        watched: list[QuerySet[Any, Any]] = [
            self._keys.values_list("id", "scopes", "fleet_id", *ApiKey.LIMITS, *owners),
            self._grants.values_list("user", "fleet_id", "expires_at"),
            self._fleets,
        ]
        self._queries = [each.query.sql_with_params() for each in watched]
        self._next_expiry: datetime | None = None

    async def __call__(self) -> Mapping[str, Caller]:
        return await sync_to_async(self._refresh)()

    def _refresh(self) -> Mapping[str, Caller]:
        try:
            now, rows = timezone.now(), []
            with connection.cursor() as cursor:
                for query in self._queries:
                    cursor.execute(*query)
                    rows.append(cursor.fetchall())
            if rows != self._rows or (self._next_expiry and now >= self._next_expiry):
                expiries = self._grants.filter(expires_at__gt=now).values_list("expires_at", flat=True)
                self._next_expiry = min(filter(None, expiries), default=None)
                self._callers, self._rows = self._work_out(), rows
            return self._callers
        except (DatabaseError, InterfaceError):
            # No Django request ends here to drop a broken connection.
            connection.close()
            raise

    def _work_out(self) -> dict[str, Caller]:
        every_route = [
            Route(fleet_id, name, int(created_at.timestamp()), switched_off=ceiling == 0, observed=observed)
            for fleet_id, name, created_at, observed, ceiling in self._fleets.all()
        ]

        @cache
        def routes(held: Reach) -> dict[str, Route]:
            return {route.name: route for route in every_route if route.fleet_id in held}

        def caller(key: ApiKey) -> Caller:
            held = reach(key, Scope.INFER)
            limits = KeyLimits(key.max_concurrent, key.requests_per_minute, key.tokens_per_minute)
            return Caller(key.id, bool(held), routes(held), None if limits == KeyLimits() else limits)

        return {key.digest: caller(key) for key in self._keys.prefetch_related("user__grants")}
