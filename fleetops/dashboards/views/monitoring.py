"""The endpoints for load balancers and Prometheus."""

from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import require_safe
from prometheus_client.exposition import choose_encoder

from fleetops.access.keys import key_from_request
from fleetops.access.models import Scope
from fleetops.access.permissions import Denied, NotAuthenticated, require
from fleetops.dashboards.prometheus_metrics import SiteCollector
from fleetops.fleets.snapshot import SiteSnapshot
from fleetops.record.log import head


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


@require_safe
@gzip_page
def metrics(request: HttpRequest) -> HttpResponse:
    try:
        if not ((key := key_from_request(request)) or request.user.is_authenticated):
            raise NotAuthenticated("Send a key with the scope 'metrics', as 'Authorization: Bearer KEY'.")
        granted = require(key or request.user, Scope.METRICS)
    except NotAuthenticated as refusal:
        return HttpResponse(f"{refusal}\n", "text/plain", 401, headers={"WWW-Authenticate": "Bearer"})
    except Denied as refusal:
        return HttpResponse(f"{refusal}\n", "text/plain", 403)
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(SiteCollector(granted)), content_type)
