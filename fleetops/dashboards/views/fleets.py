from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleetops.dashboards.alerts import alerts_in
from fleetops.dashboards.ceiling import at_the_ceiling
from fleetops.dashboards.charts import layout
from fleetops.dashboards.charts.fleet_charts import FleetCharts
from fleetops.dashboards.charts.panels import download_panel
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.top_keys import heaviest_keys
from fleetops.dashboards.views import base
from fleetops.dashboards.views.base import dashboard_view
from fleetops.fleets.models import DAY_S, Alert, Fleet
from fleetops.fleets.snapshot import FleetSnapshot, SiteSnapshot
from fleetops.fleets.url_rules import live_fleet
from fleetops.sizing.observed import observation_of
from serving.protocol.messages import ReplicaState

REPLICAS_SHOWN, FAILURES_SHOWN = 30, 3


@dashboard_view
def overview(request: HttpRequest) -> HttpResponse:
    scene = SiteSnapshot(base.watched_fleets(request))
    concerns = alerts_in(scene, with_nodes=base.watched(request).everywhere)
    rank = {each.fleet: place for place, each in reversed(list(enumerate(concerns)))}
    ordered = sorted(scene.fleets, key=lambda own: rank.get(own.fleet.name, len(concerns)))
    rows = [(own, observation_of(own.fleet)) for own in ordered]
    return base.show(request, "overview", {"scene": scene, "concerns": concerns, "rows": rows})


@dashboard_view
def fleet(request: HttpRequest, name: str) -> HttpResponse:
    found, window = live_fleet(request, name), Window.asked(request.GET)
    scene = SiteSnapshot([found])
    [own] = scene.fleets
    context = base.about(request, found) | {
        "scene": scene,
        "own": own,
        "concerns": alerts_in(scene, with_nodes=False),
        "ceiling": at_the_ceiling(scene, own) if Alert.CEILING in found.alerts else None,
        "heaviest": heaviest_keys(found)
        if own.queued or own.latest.late or Alert.CEILING in found.alerts
        else [],
        "observation": observation_of(found),
        **_replicas(scene, own, everyone=request.GET.get("replicas") == "all"),
    }
    return base.show(request, "fleet", context | ({} if base.is_refresh(request) else _charts(found, window)))


@dashboard_view
def charts(request: HttpRequest, name: str) -> HttpResponse:
    """The part of a fleet's page that is refreshed less often."""
    found = live_fleet(request, name)
    context = base.about(request, found) | _charts(found, Window.asked(request.GET))
    return render(request, "dashboards/live/history.html", context)


@dashboard_view
def chart_csv(request: HttpRequest, name: str, chart: str) -> HttpResponse:
    board = FleetCharts(live_fleet(request, name), window := Window.asked(request.GET))
    return download_panel(name, base.panel_named(board.panels, chart), window)


def _charts(found: Fleet, window: Window) -> dict[str, Any]:
    board = FleetCharts(found, window)
    # Imported traffic has no rollups, so a long range of it is slow to read.
    refresh_s = window.refresh_s if found.backend.metered_here or window.span_s <= DAY_S else None
    context = {"total": board.total, "happenings": board.happenings(), "refresh_s": refresh_s}
    return context | layout.context_of(window, board.panels, board.marks())


def _replicas(scene: SiteSnapshot, own: FleetSnapshot, *, everyone: bool) -> dict[str, Any]:
    troubled_first = sorted(own.replicas, key=lambda each: each.state == ReplicaState.READY)
    rows = []
    shown = troubled_first if everyone else troubled_first[:REPLICAS_SHOWN]
    for each in (*shown, *own.failures[:FAILURES_SHOWN]):
        report = (seen := scene.nodes.get(each.node)) and seen.report
        wish = scene.pending_operations.get(each.id)
        rows.append(
            (
                each,
                each.reason or (wish and wish.reason),
                scene.in_flight.get(each.id),
                report and report.loads.get(each.id),
            )
        )
    digest = own.fleet.replica_spec.digest if own.replicas else ""
    return {
        "replicas": rows,
        "more_replicas": len(own.replicas) - len(shown),
        "updating": any(each.digest not in ("", digest) for each in own.replicas),
    }
