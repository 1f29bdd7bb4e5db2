from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse
from django.views.decorators.cache import never_cache

from fleetops.fleets.snapshot import SiteSnapshot
from fleetops.record.log import head


@never_cache
def healthz(request: HttpRequest) -> HttpResponse:
    return HttpResponse("ok\n", "text/plain")


@never_cache
def readyz(request: HttpRequest) -> HttpResponse:
    try:
        head()
        fault: str | None = SiteSnapshot().outage
    except DatabaseError:
        fault = "The database does not answer."
    return HttpResponse(f"{fault or 'ok'}\n", "text/plain", status=503 if fault else 200)
