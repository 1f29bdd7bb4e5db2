"""Views for programs: feeds, llms.txt, robots.txt and the sitemap."""

import math

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render

from fleetops.record import log
from fleetops.record.visibility import Reader
from fleetops.thread import feeds
from fleetops.thread.pages import contexts
from fleetops.thread.pages.links import Links
from fleetops.thread.pages.listing import FilterForm
from fleetops.thread.views.caching import public_view
from fleetops.thread.views.public import TEXT

# A sitemap may hold 50,000 addresses; a longer record gets an index of several.
SITEMAP_ENTRIES = 10_000


@public_view
def feed(request: HttpRequest, name: str = "") -> HttpResponse:
    if not (filters := FilterForm(request.GET)).is_valid():
        return HttpResponse(filters.error_message(), TEXT, status=400)
    query = filters.query()
    name = name or query.fleet
    if name and not contexts.fleet_is_known(Reader(), name):
        raise Http404
    return HttpResponse(feeds.feed(Links(settings.PUBLIC_URL), name, query), feeds.Feed.content_type)


@public_view
def llms_txt(request: HttpRequest) -> HttpResponse:
    return HttpResponse(feeds.llms_txt(Links(settings.PUBLIC_URL)), TEXT)


@public_view
def robots_txt(request: HttpRequest) -> HttpResponse:
    # Filters make endless URLs, and the sitemap already lists every entry.
    return HttpResponse(f"User-agent: *\nDisallow: /*?\nSitemap: {settings.PUBLIC_URL}/sitemap.xml\n", TEXT)


@public_view
def sitemap(request: HttpRequest, part: str = "") -> HttpResponse:
    links, reader = Links(settings.PUBLIC_URL), Reader()
    parts, number = math.ceil(log.head().seq / SITEMAP_ENTRIES), int(part or 1)
    if number > parts:
        raise Http404
    if index := parts > 1 and not part:
        urls = [links.path(f"sitemap-{each}.xml") for each in range(1, parts + 1)]
    else:
        urls = []
        if number == 1:
            urls = [links.thread(), links.verify(), *map(links.fleet, contexts.fleet_names(reader))]
        last = number * SITEMAP_ENTRIES
        seqs = reader.readable().filter(entry__gt=last - SITEMAP_ENTRIES, entry__lte=last)
        urls += map(links.entry, seqs.values_list("entry_id", flat=True))
    return render(request, "thread/sitemap.xml", {"index": index, "urls": urls}, "application/xml")
