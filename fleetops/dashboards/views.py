from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from django.views.decorators.vary import vary_on_headers

from fleetops.access.models import Scope
from fleetops.access.permissions import require
from fleetops.fleets.models import Fleet
from fleetops.fleets.node_status import nodes_for
from fleetops.fleets.status import NO_REDIS, outage, status_of
from fleetops.record.reading import Reader
from fleetops.sizing.observed import observation_of


@never_cache
@require_safe
@vary_on_headers("HX-Request")
def dashboard(request: HttpRequest, name: str | None = None) -> HttpResponse:
    held = require(request.user, Scope.METRICS)
    if name is None:
        fleets = [fleet for fleet in Fleet.objects.live() if fleet.id in held]
    else:
        fleets = [get_object_or_404(Fleet.objects.live().known_to(Reader.of(request.user)), name=name)]
        require(request.user, Scope.METRICS, fleets[0].id)
    template = "dashboards/figures.html" if getattr(request, "htmx", False) else "dashboards/page.html"
    fault = outage()
    nodes = [] if name or fault == NO_REDIS else nodes_for(held)
    shown = list(zip(status_of(fleets), map(observation_of, fleets), strict=True))
    return render(request, template, {"name": name, "fleets": shown, "outage": fault, "nodes": nodes})
