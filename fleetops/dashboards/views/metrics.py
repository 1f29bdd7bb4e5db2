from django.http import HttpRequest, HttpResponse
from django.views.decorators.gzip import gzip_page
from django.views.decorators.http import require_safe
from prometheus_client.exposition import choose_encoder

from fleetops.access.keys import key_sent
from fleetops.access.models import Scope
from fleetops.access.permissions import Denied, Unidentified, require
from fleetops.dashboards.prometheus_metrics import Exposition


@require_safe
@gzip_page
def metrics(request: HttpRequest) -> HttpResponse:
    try:
        if not ((key := key_sent(request)) or request.user.is_authenticated):
            raise Unidentified("Send a key with the scope 'metrics', as 'Authorization: Bearer KEY'.")
        held = require(key or request.user, Scope.METRICS)
    except Unidentified as refusal:
        return HttpResponse(f"{refusal}\n", "text/plain", 401, headers={"WWW-Authenticate": "Bearer"})
    except Denied as refusal:
        return HttpResponse(f"{refusal}\n", "text/plain", 403)
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    return HttpResponse(encode(Exposition(held)), content_type)
