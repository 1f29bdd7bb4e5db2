"""Access rules for the URLs that name a fleet."""

from django.http import Http404, HttpRequest

from fleetops.access.permissions import author_of, require
from fleetops.access.url_rules import Rule
from fleetops.fleets.models import Fleet
from fleetops.record.visibility import Reader

FOUND = "fleetops.fleet"


def fleet_known_to(request: HttpRequest, name: str) -> Fleet:
    """Finds a fleet. Requires a login first, so that nobody can probe for the names of private fleets."""
    if FOUND not in request.META:
        # Also a removed one, so that text that was being written about it is not lost to a 404.
        request.META[FOUND] = Fleet.objects.known_to(Reader.of(author_of(request.user))).last_named(name)
    fleet: Fleet | None = request.META[FOUND]
    if fleet is None:
        raise Http404
    return fleet


def live_fleet(request: HttpRequest, name: str) -> Fleet:
    if (fleet := fleet_known_to(request, name)).removed_at:
        raise Http404
    return fleet


def on_the_fleet(scope: str) -> Rule:
    return lambda request, name, **path: require(request.user, scope, fleet_known_to(request, name).id)
