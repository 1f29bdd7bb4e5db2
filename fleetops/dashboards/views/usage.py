from django.http import HttpRequest, HttpResponse

from fleetops.access.models import Scope
from fleetops.access.permissions import reach
from fleetops.dashboards.charts import layout
from fleetops.dashboards.charts.panels import download, download_panel
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.top_keys import heaviest_keys
from fleetops.dashboards.usage import Row, table_of, usage_of, usage_panels
from fleetops.dashboards.views import base
from fleetops.dashboards.views.base import dashboard_view
from fleetops.fleets.models import Fleet
from fleetops.fleets.url_rules import fleet_known_to
from serving.router.metrics.meter import KeyUsage

ROWS_SHOWN = 100


@dashboard_view
def usage(request: HttpRequest, name: str = "") -> HttpResponse:
    (window, rows), total = _usage(request, name), KeyUsage()
    for row in rows:
        total.absorb(row.use)
    context = {
        "window": window,
        "rows": rows[:ROWS_SHOWN],
        "more": max(0, len(rows) - ROWS_SHOWN),
        "total": total,
        "operated": reach(request.user, Scope.OPERATE),
    }
    if name:
        fleet = fleet_known_to(request, name)
        context["heaviest"] = [] if window.until else heaviest_keys(fleet)
        context |= base.about(request, fleet) | layout.context_of(
            window, usage_panels(fleet, window, rows) if rows else [], {}
        )
    else:
        # A name leads to the last fleet that bore it.
        removed = {row.fleet for row in rows if row.fleet and row.fleet.removed_at}
        context["unlinked"] = [each for each in removed if Fleet.objects.last_named(each.name) != each]
    return base.show(request, "usage", context)


@dashboard_view
def keys_csv(request: HttpRequest, name: str = "") -> HttpResponse:
    window, rows = _usage(request, name)
    return download(f"{name or 'fleets'}-usage-{window.range}", table_of(rows))


@dashboard_view
def chart_csv(request: HttpRequest, name: str, chart: str) -> HttpResponse:
    window, rows = _usage(request, name)
    panels = usage_panels(fleet_known_to(request, name), window, rows)
    return download_panel(f"{name}-usage", base.panel_named(panels, chart), window)


def _usage(request: HttpRequest, name: str) -> tuple[Window, list[Row]]:
    window = Window.asked(request.GET, "24h")
    since, until, held = window.edges[0], window.edges[-1], base.watched(request)
    if name:
        return window, usage_of([fleet_known_to(request, name)], since, until)
    # Removed fleets too. A request with no fleet may have been meant for any of them.
    return window, usage_of(list(Fleet.objects.within(held)), since, until, with_unrouted=held.everywhere)
