"""The overview, and each fleet's dashboard."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetops.dashboards.alerts import all_alerts
from fleetops.dashboards.charts.fleet_charts import FleetCharts
from fleetops.dashboards.charts.layout import chart_context
from fleetops.dashboards.charts.observed import observed_window
from fleetops.dashboards.charts.panels import panel_csv
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.remediation import ceiling_options
from fleetops.dashboards.top_keys import top_keys
from fleetops.dashboards.views import base
from fleetops.dashboards.views.base import dashboard_view
from fleetops.fleets.models import DAY_S, Alert, Fleet
from fleetops.fleets.snapshot import FleetSnapshot, SiteSnapshot
from fleetops.fleets.url_rules import live_fleet
from fleetops.sizing.observed import observation_of
from serving.protocol.capacity import Limit
from serving.protocol.messages import ReplicaState

REPLICAS_SHOWN, FAILURES_SHOWN = 30, 3


@dashboard_view
def overview(request: HttpRequest) -> HttpResponse:
    granted = base.metrics_scope(request)
    site = SiteSnapshot(list(Fleet.objects.live().within(granted)))
    alerts = all_alerts(site, with_nodes=granted.everywhere)
    # Fleets are listed in the order of their first alerts.
    rank = {each.fleet: index for index, each in reversed(list(enumerate(alerts)))}
    ordered = sorted(site.fleets, key=lambda state: rank.get(state.fleet.name, len(alerts)))
    rows = [(state, observation_of(state.fleet)) for state in ordered]
    return base.render_page(request, "overview", {"alerts": alerts, "rows": rows})


@dashboard_view
def fleet_page(request: HttpRequest, name: str) -> HttpResponse:
    fleet = live_fleet(request, name)
    window = (
        Window.from_query(request.GET) if fleet.backend.metered_here else observed_window(fleet, request.GET)
    )
    site, at_ceiling = SiteSnapshot([fleet]), Alert.CEILING in fleet.alerts
    [state] = site.fleets
    context = base.fleet_context(request, fleet) | {
        "site": site,
        "state": state,
        "alerts": all_alerts(site),
        "ceiling": ceiling_options(site, state) if at_ceiling else None,
        "top_keys": top_keys(fleet) if state.queued or state.latest.late or at_ceiling else [],
        "observation": observation_of(fleet),
        **_replica_table(site, state, show_all=request.GET.get("replicas") == "all"),
    }
    if not base.is_refresh(request):
        context |= _history(fleet, window)
    return base.render_page(request, "fleet", context)


@dashboard_view
def charts(request: HttpRequest, name: str) -> HttpResponse:
    """Renders the charts and events of a fleet's page, which are refreshed less often than the rest."""
    fleet = live_fleet(request, name)
    context = base.fleet_context(request, fleet) | _history(fleet, Window.from_query(request.GET))
    return render(request, "dashboards/live/history.html", context)


@dashboard_view
def chart_csv(request: HttpRequest, name: str, chart: str) -> HttpResponse:
    panels = FleetCharts(live_fleet(request, name), window := Window.from_query(request.GET)).panels
    return panel_csv(name, base.panel_or_404(panels, chart), window)


def _history(fleet: Fleet, window: Window) -> dict[str, Any]:
    history = FleetCharts(fleet, window)
    # Imported traffic has no rollups, so a long range of it is too slow to refresh.
    refresh_s = window.refresh_s if fleet.backend.metered_here or window.span_s <= DAY_S else None
    context = {"total": history.total, "events": history.latest_events(), "refresh_s": refresh_s}
    return context | chart_context(window, history.panels, history.markers())


def _replica_table(site: SiteSnapshot, state: FleetSnapshot, *, show_all: bool) -> dict[str, Any]:
    ready_last = sorted(state.loads, key=lambda each: each.replica.state == ReplicaState.READY)
    shown, rows = ready_last if show_all else ready_last[:REPLICAS_SHOWN], []
    for load in (*shown, *map(site.load_of, state.failures[:FAILURES_SHOWN])):
        each = load.replica
        report, operation = site.report_of(each.node), site.pending_operations.get(each.id)
        reason = each.reason or (operation and operation.reason)
        rows.append((each, reason, load, report and report.loads.get(each.id)))
    return {
        "replicas": rows,
        "has_kv_usage": any(each.kv_usage is not None for each in shown),
        "has_cache_hits": any(each.cached_share is not None for each in shown),
        "unknown_limits": sum(each.limit == Limit.UNKNOWN for each in state.in_state(ReplicaState.READY)),
        "more_replicas": len(state.replicas) - len(shown),
        "updating": bool(
            shown and {each.digest for each in state.replicas} - {"", state.fleet.replica_spec.digest}
        ),
    }
