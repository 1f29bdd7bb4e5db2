from collections import defaultdict
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from redis import RedisError

from fleetops.access.models import Scope
from fleetops.access.permissions import reach
from fleetops.dashboards.alerts import outages
from fleetops.dashboards.views import base
from fleetops.dashboards.views.base import dashboard_view
from fleetops.fleets.controller.nodes import look
from fleetops.fleets.models import Fleet, Replica
from serving.protocol import log_tails
from serving.protocol.redis_clients import connect


@dashboard_view
def nodes(request: HttpRequest, node: str = "") -> HttpResponse:
    redis, page = connect(settings.REDIS_URL), "node" if node else "nodes"
    try:
        seen = look(redis)
    except RedisError:
        return base.show(
            request, page, {"name": node, "fault": "Redis does not answer, so nothing is known of the nodes."}
        )
    launched = defaultdict(list)
    for replica in Replica.objects.live().launched().brief():
        launched[replica.node].append(replica)
    if not node:
        rows = [(name, each, len(launched[name])) for name, each in seen.items()]
        return base.show(request, page, {"nodes": rows, "concerns": outages()})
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
        context["tail"] = log_tails.ask(
            redis, node, log_tails.KEEPER, wait=bool(report) and not base.is_refresh(request)
        )
    return base.show(request, page, context)
