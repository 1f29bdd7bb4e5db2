"""The public views: pages, the files under /log/, feeds, llms.txt, robots.txt and the sitemap."""

import math
from dataclasses import replace
from typing import Any

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render

from fleetops.access.models import Scope
from fleetops.access.permissions import ADMINISTER, permitted_fleets
from fleetops.fleets.entries import notes
from fleetops.fleets.entries.redaction import obstacle_to_redacting, withheld
from fleetops.fleets.timeline import DecisionState
from fleetops.record import log
from fleetops.record.files import VERIFY_SCRIPT, read_file
from fleetops.record.models import Kind
from fleetops.record.visibility import Reader
from fleetops.thread import feeds
from fleetops.thread.pages import contexts
from fleetops.thread.pages.links import Links
from fleetops.thread.pages.listing import KIND_CHOICES, FilterForm, page_of
from fleetops.thread.views.caching import public_view

TEXT = "text/plain; charset=utf-8"
# A sitemap may hold 50,000 addresses; a longer record gets an index of several.
SITEMAP_ENTRIES = 10_000


class Viewer:
    """Who is viewing a page. With `?as=stranger`, a logged-in user sees what an anonymous reader sees."""

    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self.as_stranger = request.user.is_authenticated and request.GET.get("as") == "stranger"
        self.may_write = request.user.is_authenticated and not self.as_stranger
        self.reader = Reader() if self.as_stranger else Reader.of(request.user)

    def render(self, template: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
        links = Links(as_stranger=self.as_stranger)
        return render(self.request, template, context | {"links": links}, status=status)

    def not_found(self) -> HttpResponse:
        return self.render("404.html", {}, 404)


@public_view
def thread(request: HttpRequest, name: str = "") -> HttpResponse:
    viewer, filters = Viewer(request), FilterForm(request.GET)
    if not filters.is_valid():
        return viewer.render("400.html", {"error": filters.error_message()}, 400)
    reader, query = viewer.reader, filters.query()
    query = replace(query, fleet=name or query.fleet)
    if query.fleet and not contexts.fleet_is_known(reader, query.fleet):
        return viewer.not_found()
    context = contexts.list_context(reader, query, page_of(reader, query))
    context |= {"fleet_names": contexts.fleet_names(reader), "kinds": KIND_CHOICES}
    if viewer.may_write:
        context["deciding"] = permitted_fleets(request.user, Scope.DECIDE)
        context["replying"] = permitted_fleets(request.user, Scope.REPLY)
        current = context["current_decisions"]
        context["has_withheld"] = query.fleet and any(withheld(each.fleet_id).exists() for each in current)
    return viewer.render("thread/list.html", context)


@public_view
def entry(request: HttpRequest, seq: str) -> HttpResponse:
    viewer = Viewer(request)
    row = viewer.reader.listed().filter(entry=int(seq)).first()
    if row is None:
        return viewer.not_found()
    context = contexts.entry_context(viewer.reader, viewer.reader.show(row))
    if viewer.may_write and viewer.reader.may_read(row):
        kinds = [Kind.REPLY, Kind.CORRECTION, *([Kind.OUTCOME] if row.kind == Kind.DECISION else [])]
        context["may"] = {kind.value: notes.may_respond(request.user, kind, row) for kind in kinds}
        status = context["entry"].status
        begins_later = status and status.state == DecisionState.SCHEDULED and not status.by
        context["may"]["cancel"] = begins_later and row.fleet_id in permitted_fleets(
            request.user, Scope.DECIDE
        )
        redactable = not obstacle_to_redacting(context["entry"])
        context["may"]["redact"] = redactable and permitted_fleets(request.user, ADMINISTER)
    return viewer.render("thread/entry.html", context)


@public_view
def verify(request: HttpRequest) -> HttpResponse:
    viewer = Viewer(request)
    context = contexts.verify_context(viewer.reader) | {"site": settings.PUBLIC_URL}
    return viewer.render("thread/verify.html", context)


@public_view
def file(request: HttpRequest, name: str) -> HttpResponse:
    if (content := read_file(Viewer(request).reader, name)) is None:
        raise Http404
    return HttpResponse(content, "application/json" if name.endswith(".json") else TEXT)


@public_view
def verify_script(request: HttpRequest) -> HttpResponse:
    return HttpResponse(VERIFY_SCRIPT.read_bytes(), TEXT)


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
