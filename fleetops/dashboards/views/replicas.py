from datetime import timedelta
from typing import Any

from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from redis import RedisError

from fleetops.dashboards.alerts import site_alerts
from fleetops.dashboards.charts import layout
from fleetops.dashboards.charts.panels import download_panel
from fleetops.dashboards.charts.routed import replica_panels
from fleetops.dashboards.charts.window import RANGES, Window
from fleetops.dashboards.views import base
from fleetops.dashboards.views.base import dashboard_view
from fleetops.fleets import operations
from fleetops.fleets.models import Replica, ReplicaEvent
from fleetops.fleets.snapshot import SiteSnapshot
from fleetops.fleets.url_rules import live_fleet
from fleetops.times import stamp
from serving.protocol import log_tails, routing_table
from serving.protocol.messages import PHASES
from serving.protocol.redis_clients import connect

# Only samples have figures for each replica, and an hour has 720 of them.
LONGEST_RANGE = "1h"
EJECTIONS_SHOWN = 10


@dashboard_view
def replica(request: HttpRequest, name: str, replica_id: str) -> HttpResponse:
    found = get_object_or_404((fleet := live_fleet(request, name)).replicas, id=replica_id)
    window, wish = _window(request, found), operations.pending_operations([found]).get(found.id)
    actions = [action.value for action in operations.Action if not operations.obstacle(found, action)]
    site = SiteSnapshot()
    context = base.about(request, fleet) | {
        "replica": found,
        "wish": wish,
        "drained_at": found.events.filter(kind=ReplicaEvent.Kind.DRAIN).values_list("at", flat=True).last(),
        "concerns": list(site_alerts(site)),
        "actions": actions + [operations.RETURN] * bool(wish and wish.until),
        "phases": [(phase, found.phases[phase]) for phase in PHASES if phase in found.phases],
        "ejections": found.ejections.order_by("-at")[:EJECTIONS_SHOWN],
        "ranges": RANGES[: RANGES.index(LONGEST_RANGE) + 1],
        **layout.context_of(window, replica_panels(found, window), {}),
    }
    try:
        context |= _from_its_node(request, site, found)
    except RedisError:
        context["fault"] = "Redis is unreachable, so its load and its log are not known."
    return base.show(request, "replica", context)


@dashboard_view
def chart_csv(request: HttpRequest, name: str, replica_id: str, chart: str) -> HttpResponse:
    found = get_object_or_404(live_fleet(request, name).replicas, id=replica_id)
    window = _window(request, found)
    return download_panel(f"{name}-{found}", base.panel_named(replica_panels(found, window), chart), window)


def _window(request: HttpRequest, found: Replica) -> Window:
    its_end = (
        {"until": stamp((found.stopped_at + timedelta(seconds=30)).timestamp())} if found.stopped_at else {}
    )
    return Window.asked(its_end | request.GET.dict(), "15m", longest=LONGEST_RANGE)


def _from_its_node(request: HttpRequest, site: SiteSnapshot, found: Replica) -> dict[str, Any]:
    redis = connect(settings.REDIS_URL)
    known: dict[str, Any] = {"in_flight": routing_table.in_flight(redis, [found.id])[found.id]}
    if not found.key:
        return known
    if (report := site.report_of(found.node)) is None:
        return known | {"fault": f"Its node {found.node} is silent, so its load and its log are not known."}
    return known | {
        "load": report.loads.get(found.id),
        "gpus": [] if found.stopped_at else [gpu for gpu in report.gpus if gpu.id in found.gpu_ids],
        # The figures of a GPU that it shares tell of other fleets.
        "sees_gpus": found.granted_bytes is None or base.watched(request).everywhere,
        "tail": log_tails.ask(redis, found.node, found.id, wait=not base.is_refresh(request)),
    }
