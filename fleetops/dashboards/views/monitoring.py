"""The endpoints for load balancers and Prometheus."""

from collections.abc import Callable
from functools import wraps

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import require_safe
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, choose_encoder

from fleetops.access.keys import key_from_request
from fleetops.access.models import Scope
from fleetops.access.permissions import Denied, FleetScope, NotAuthenticated, require
from fleetops.dashboards import engine_metrics
from fleetops.dashboards.prometheus_metrics import SiteCollector
from fleetops.fleets.snapshot import SiteSnapshot
from fleetops.record.log import head
from fleetops.thread.views.caching import View


@never_cache
def healthz(request: HttpRequest) -> HttpResponse:
    return HttpResponse("ok\n", "text/plain")


@never_cache
def readyz(request: HttpRequest) -> HttpResponse:
    try:
        head()
        outage: str | None = SiteSnapshot().outage
    except DatabaseError:
        outage = "The database is unreachable."
    return HttpResponse(f"{outage or 'ok'}\n", "text/plain", status=503 if outage else 200)


def for_prometheus(view: Callable[..., HttpResponse]) -> View:
    """Passes a view the fleets on which the caller has `metrics`. The caller may send a key, or log in."""

    @wraps(view)
    def wrapper(request: HttpRequest, **path: str) -> HttpResponse:
        try:
            if not ((key := key_from_request(request)) or request.user.is_authenticated):
                raise NotAuthenticated("Send a key with the scope 'metrics', as 'Authorization: Bearer KEY'.")
            granted = require(key or request.user, Scope.METRICS)
        except NotAuthenticated as refusal:
            return HttpResponse(f"{refusal}\n", "text/plain", 401, headers={"WWW-Authenticate": "Bearer"})
        except Denied as refusal:
            return HttpResponse(f"{refusal}\n", "text/plain", 403)
        return view(request, granted, **path)

    return require_safe(gzip_page(wrapper))


@for_prometheus
def metrics(request: HttpRequest, granted: FleetScope) -> HttpResponse:
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(SiteCollector(granted)), content_type)


@for_prometheus
def replica_targets(request: HttpRequest, granted: FleetScope) -> HttpResponse:
    """Lists the launched replicas for Prometheus's HTTP service discovery."""
    host, groups = request.get_host(), []
    for replica, fleet, node in engine_metrics.scrapable(granted).values_list("id", "fleet__name", "node"):
        # They all have the site's address, which would otherwise be their `instance`.
        labels = {"fleet": fleet, "replica": replica, "node": node, "instance": replica}
        labels["__metrics_path__"] = reverse("replica-metrics", args=[replica])
        groups.append({"targets": [host], "labels": labels})
    return JsonResponse(groups, safe=False)


@for_prometheus
def replica_metrics(request: HttpRequest, granted: FleetScope, replica_id: str) -> HttpResponse:
    if (replica := engine_metrics.scrapable(granted).filter(id=replica_id).first()) is None:
        reason = "Your fleets have no such running replica. An external server must be scraped directly."
        return HttpResponse(f"{reason}\n", "text/plain", 404)
    try:
        return HttpResponse(engine_metrics.scrape(replica), CONTENT_TYPE_PLAIN_0_0_4)
    except engine_metrics.ScrapeFailed as failure:
        return HttpResponse(f"{failure}\n", "text/plain", failure.status)
