from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.http import require_safe

from fleetops.record.files import read_file
from fleetops.record.log import published

LISTED = 50


@require_safe
def index(request: HttpRequest) -> HttpResponse:
    entries = list(published()[:LISTED])
    context = {"entries": entries, "head": entries[0], "public_url": settings.PUBLIC_URL}
    return render(request, "thread/log.html", context)


@require_safe
def file(request: HttpRequest, name: str) -> HttpResponse:
    if (content := read_file(name)) is None:
        raise Http404
    return HttpResponse(
        content, "application/json" if name.endswith(".json") else "text/plain; charset=utf-8"
    )
