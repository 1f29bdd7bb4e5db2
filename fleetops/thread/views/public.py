"""The public views: pages, the files under /log/, feeds, llms.txt, robots.txt and the sitemap."""

from dataclasses import replace
from typing import Any

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render

from fleetops.access.models import Scope
from fleetops.access.permissions import ADMINISTER, reach
from fleetops.fleets.entries import notes
from fleetops.fleets.entries.redaction import obstacle_to_redacting, withheld
from fleetops.fleets.timeline import DecisionState
from fleetops.record.files import VERIFY_SCRIPT, read_file
from fleetops.record.models import Kind
from fleetops.record.visibility import Reader
from fleetops.thread.pages import contexts
from fleetops.thread.pages.links import Links
from fleetops.thread.pages.listing import KIND_CHOICES, FilterForm, page_of
from fleetops.thread.views.caching import public_view

TEXT = "text/plain; charset=utf-8"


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
        return viewer.render("400.html", {"fault": filters.error_message()}, 400)
    reader, query = viewer.reader, filters.query()
    query = replace(query, fleet=name or query.fleet)
    if query.fleet and not contexts.fleet_is_known(reader, query.fleet):
        return viewer.not_found()
    context = contexts.list_context(reader, query, page_of(reader, query))
    context |= {"fleet_names": contexts.fleet_names(reader), "kinds": KIND_CHOICES}
    if viewer.may_write:
        context["deciding"] = reach(request.user, Scope.DECIDE)
        context["replying"] = reach(request.user, Scope.REPLY)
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
        context["may"]["cancel"] = begins_later and row.fleet_id in reach(request.user, Scope.DECIDE)
        redactable = not obstacle_to_redacting(context["entry"])
        context["may"]["redact"] = redactable and reach(request.user, ADMINISTER)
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
