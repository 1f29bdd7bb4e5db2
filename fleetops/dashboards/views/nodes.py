from collections import defaultdict
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from redis import RedisError

from fleetops.access.models import Scope
from fleetops.access.permissions import reach
from fleetops.dashboards.attention import outages
from fleetops.dashboards.views import showing
from fleetops.dashboards.views.showing import dashboard_view
from fleetops.fleets.models import Fleet, Replica
from fleetops.fleets.nodes import look
from serving.connections import connect
from serving.node import tails


@dashboard_view
def nodes(request: HttpRequest, node: str = "") -> HttpResponse:
    redis, page = connect(settings.REDIS_URL), "node" if node else "nodes"
    try:
        seen = look(redis)
    except RedisError:
        return showing.show(
            request, page, {"name": node, "fault": "Redis does not answer, so nothing is known of the nodes."}
        )
    launched = defaultdict(list)
    for replica in Replica.objects.live().launched().brief():
        launched[replica.node].append(replica)
    if not node:
        rows = [(name, each, len(launched[name])) for name, each in seen.items()]
        return showing.show(request, page, {"nodes": rows, "concerns": outages()})
    if node not in seen:
        raise Http404
    report, names = seen[node].report, Fleet.objects.names()
    context: dict[str, Any] = {
        "name": node,
        "seen": seen[node],
        "concerns": outages(),
        "replicas": [
            (each, names[each.fleet_id], report and report.loads.get(each.id)) for each in launched[node]
        ],
        "may_operate": reach(request.user, Scope.OPERATE).everywhere,
    }
    with suppress(RedisError):
        context["tail"] = tails.ask(
            redis, node, tails.KEEPER, wait=bool(report) and not showing.is_refresh(request)
        )
    return showing.show(request, page, context)
