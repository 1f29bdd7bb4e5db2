"""Tells the router, which cannot import Django, what each API key may do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache
from typing import Any

from asgiref.sync import sync_to_async
from django.db import DatabaseError, InterfaceError, connection
from django.db.models import QuerySet
from django.utils import timezone

from fleetops.access.models import ApiKey, Grant, KeyThrottle, Scope, User
from fleetops.access.permissions import FleetScope, permitted_fleets
from fleetops.fleets.backends.registry import BACKENDS
from fleetops.fleets.models import Decision, Fleet
from fleetops.record.models import Body, Kind
from serving.router.auth import Caller, KeyLimits, Route


class KeyDirectory:
    """Is called several times a second, so it compares raw rows, and rebuilds only when they change."""

    def __init__(self) -> None:
        self._rows: list[list[Any]] | None = None
        self._callers: dict[str, Caller] = {}
        self._keys = ApiKey.objects.filter(revoked_at=None, user__is_active=True).order_by("id")
        self._fleets = Fleet.objects.live().values_list("id", "name", "created_at", "backend_spec__kind")
        self._grants = Grant.objects.filter(scope=Scope.INFER).order_by("id")
        self._members = User.groups.through.objects.order_by("id").values_list("user", "group")
        watched: list[QuerySet[Any, Any]] = [
            self._keys.values_list(
                "id", "scopes", "fleet_id", "expires_at", *ApiKey.LIMITS, "user__is_superuser"
            ),
            self._grants.values_list("user", "group", "fleet_id", "expires_at"),
            self._members,
            KeyThrottle.objects.order_by("id").values_list(),
            self._fleets,
            *(
                Body.objects.filter(kind=kind).order_by("-entry_id").values_list("entry")[:1]
                for kind in (Kind.DECISION, Kind.CANCELLATION)
            ),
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
                self._rebuild(now)
                self._rows = rows
            return self._callers
        except (DatabaseError, InterfaceError):
            # No Django request ends here to drop a broken connection.
            connection.close()
            raise

    def _rebuild(self, now: datetime) -> None:
        keys = list(self._keys.select_related("user").exclude(expires_at__lte=now))
        grants, throttles = list(self._grants.all()), list(KeyThrottle.objects.filter(until__gt=now))
        grants_by_user, throttles_by_key = self._by_user(grants), defaultdict(list)
        for throttle in throttles:
            throttles_by_key[throttle.key_id].append(throttle)
        fleets = list(self._fleets.all())
        timelines = Decision.objects.timelines([row[0] for row in fleets])
        off = {fleet_id for fleet_id, timeline in timelines.items() if not timeline.in_force.ceiling}
        every_route = [
            Route(
                fleet_id,
                name,
                int(created_at.timestamp()),
                switched_off=fleet_id in off,
                observed=not BACKENDS[kind].routed_here,
            )
            for fleet_id, name, created_at, kind in fleets
        ]

        @cache
        def routes(scope: FleetScope) -> dict[str, Route]:
            return {route.name: route for route in every_route if route.fleet_id in scope}

        def caller(key: ApiKey) -> Caller:
            key.user.fetched_grants = grants_by_user[key.user_id]
            scope = permitted_fleets(key, Scope.INFER)
            own = _throttled(routes(scope), throttles_by_key[key.id])
            limits = KeyLimits(key.max_concurrent, key.requests_per_minute, key.tokens_per_minute)
            return Caller(key.id, bool(scope), own, None if limits == KeyLimits() else limits)

        self._callers = {key.digest: caller(key) for key in keys}
        ends = [each.expires_at for each in keys] + [each.expires_at for each in grants]
        ends += [each.until for each in throttles]
        ends += [period.ends for timeline in timelines.values() for period in timeline.periods[:-1]]
        self._next_expiry = min((end for end in ends if end and end > now), default=None)

    def _by_user(self, grants: Sequence[Grant]) -> defaultdict[int | None, list[Grant]]:
        by_user, by_group = defaultdict[int | None, list[Grant]](list), defaultdict(list)
        for grant in grants:
            by_user[grant.user_id].append(grant)
            by_group[grant.group_id].append(grant)
        for user_id, group_id in self._members.all():
            by_user[user_id] += by_group[group_id]
        return by_user


def _throttled(routes: dict[str, Route], throttles: Sequence[KeyThrottle]) -> dict[str, Route]:
    for each in throttles:
        rate = each.requests_per_minute
        terms: dict[str, Any] = {"throttle": rate} if rate else {"paused_until": each.until.timestamp()}
        routes = {
            name: replace(route, **terms) if route.fleet_id == each.fleet_id else route
            for name, route in routes.items()
        }
    return routes
