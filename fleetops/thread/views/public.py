"""The public pages and files."""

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
    """`?as=stranger` shows someone who is logged in what everyone else sees."""

    def __init__(self, request: HttpRequest) -> None:
        self.request = request
        self.as_stranger = request.user.is_authenticated and request.GET.get("as") == "stranger"
        self.may_write = request.user.is_authenticated and not self.as_stranger
        self.reader = Reader() if self.as_stranger else Reader.of(request.user)

    def render(self, template: str, context: dict[str, Any], status: int = 200) -> HttpResponse:
        links = Links(as_stranger=self.as_stranger)
        return render(self.request, template, context | {"links": links}, status=status)

    def missing(self) -> HttpResponse:
        return self.render("404.html", {}, 404)


@public_view
def thread(request: HttpRequest, name: str = "") -> HttpResponse:
    visit, filters = Viewer(request), FilterForm(request.GET)
    if not filters.is_valid():
        return visit.render("400.html", {"fault": filters.fault()}, 400)
    reader, query = visit.reader, filters.query()
    query = replace(query, fleet=name or query.fleet)
    if query.fleet and not contexts.fleet_is_known(reader, query.fleet):
        return visit.missing()
    context = contexts.list_context(reader, query, page_of(reader, query))
    context |= {"fleet_names": contexts.fleet_names(reader), "kinds": KIND_CHOICES}
    if visit.may_write:
        context |= {
            "deciding": reach(request.user, Scope.DECIDE),
            "replying": reach(request.user, Scope.REPLY),
        }
        context["has_withheld"] = query.fleet and any(
            withheld(each.fleet_id).exists() for each in context["in_force"]
        )
    return visit.render("thread/list.html", context)


@public_view
def entry(request: HttpRequest, seq: str) -> HttpResponse:
    visit = Viewer(request)
    row = visit.reader.listed().filter(entry=int(seq)).first()
    if row is None:
        return visit.missing()
    context = contexts.entry_context(visit.reader, visit.reader.show(row))
    if visit.may_write and visit.reader.may_read(row):
        kinds = [Kind.REPLY, Kind.CORRECTION, *[Kind.OUTCOME] * (row.kind == Kind.DECISION)]
        context["may"] = {kind.value: notes.may_respond(request.user, kind, row) for kind in kinds}
        status = context["entry"].status
        begins_later = status and status.state == DecisionState.SCHEDULED and not status.by
        context["may"]["cancel"] = begins_later and row.fleet_id in reach(request.user, Scope.DECIDE)
        redactable = not obstacle_to_redacting(context["entry"])
        context["may"]["redact"] = redactable and reach(request.user, ADMINISTER)
    return visit.render("thread/entry.html", context)


@public_view
def verify(request: HttpRequest) -> HttpResponse:
    visit = Viewer(request)
    return visit.render(
        "thread/verify.html", contexts.verify_context(visit.reader) | {"site": settings.PUBLIC_URL}
    )


@public_view
def file(request: HttpRequest, name: str) -> HttpResponse:
    if (content := read_file(Viewer(request).reader, name)) is None:
        raise Http404
    return HttpResponse(content, "application/json" if name.endswith(".json") else TEXT)


@public_view
def verify_script(request: HttpRequest) -> HttpResponse:
    return HttpResponse(VERIFY_SCRIPT.read_bytes(), TEXT)
