from django.http import HttpRequest, HttpResponse

from fleetops.access.models import Scope
from fleetops.access.permissions import reach
from fleetops.dashboards.charts import drawing
from fleetops.dashboards.charts.downloads import download, download_panel
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.usage import Row, table_of, usage_of, usage_panels
from fleetops.dashboards.views import showing
from fleetops.dashboards.views.showing import dashboard_view
from fleetops.fleets.gates import live_fleet
from serving.router.meter import Use

ROWS_SHOWN = 100


@dashboard_view
def usage(request: HttpRequest, name: str = "") -> HttpResponse:
    (window, rows), total = _usage(request, name), Use()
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
        fleet = live_fleet(request, name)
        context |= showing.about(request, fleet) | drawing.context_of(
            window, usage_panels(fleet, window, rows) if rows else [], {}
        )
    return showing.show(request, "usage", context)


@dashboard_view
def keys_csv(request: HttpRequest, name: str = "") -> HttpResponse:
    window, rows = _usage(request, name)
    return download(f"{name or 'fleets'}-usage-{window.range}", table_of(rows))


@dashboard_view
def chart_csv(request: HttpRequest, name: str, chart: str) -> HttpResponse:
    window, rows = _usage(request, name)
    panels = usage_panels(live_fleet(request, name), window, rows)
    return download_panel(f"{name}-usage", showing.panel_named(panels, chart), window)


def _usage(request: HttpRequest, name: str) -> tuple[Window, list[Row]]:
    window = Window.asked(request.GET, "24h")
    fleets = [live_fleet(request, name)] if name else showing.watched_fleets(request)
    return window, usage_of(fleets, window.edges[0], window.edges[-1])
