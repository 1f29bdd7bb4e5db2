"""What the dashboards' views share."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe
from django.views.decorators.vary import vary_on_headers

from fleetops.access.models import Scope
from fleetops.access.permissions import FleetScope, permitted_fleets
from fleetops.dashboards.charts.panels import Panel
from fleetops.dashboards.charts.window import RANGES, BadWindow
from fleetops.fleets.models import Fleet
from fleetops.thread.views.caching import View


def explains_bad_windows(view: View) -> View:
    """Answers an invalid `range` or `until` with status 400 and an explanation."""

    @wraps(view)
    def wrapper(request: HttpRequest, **path: str) -> HttpResponse:
        try:
            return view(request, **path)
        except BadWindow as error:
            return render(request, "400.html", {"error": error}, status=400)

    return wrapper


def dashboard_view(view: View) -> View:
    return require_safe(vary_on_headers("HX-Request")(explains_bad_windows(view)))


def is_refresh(request: HttpRequest) -> bool:
    return bool(getattr(request, "htmx", False))


def render_page(request: HttpRequest, page: str, context: dict[str, Any]) -> HttpResponse:
    """Renders a whole page, or for a refresh only its live part."""
    live = f"dashboards/live/{page}.html"
    context = {"ranges": RANGES, "live": live, "sees_nodes": metrics_scope(request).everywhere, **context}
    return render(request, live if is_refresh(request) else f"dashboards/{page}.html", context)


def metrics_scope(request: HttpRequest) -> FleetScope:
    return permitted_fleets(request.user, Scope.METRICS)


def fleet_context(request: HttpRequest, fleet: Fleet) -> dict[str, Any]:
    may = {
        scope.value: not fleet.removed_at and fleet.id in permitted_fleets(request.user, scope)
        for scope in Scope
    }
    return {"fleet": fleet, "root": f"/dashboard/{fleet.name}/", "may": may}


def panel_or_404(panels: Sequence[Panel], key: str) -> Panel:
    if (panel := next((each for each in panels if each.key == key), None)) is None:
        raise Http404
    return panel
