"""From a chart to a public entry."""

from dataclasses import replace

from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone

from fleetops.access.models import Scope
from fleetops.dashboards.charts.board import Board
from fleetops.dashboards.charts.distilling import distilled
from fleetops.dashboards.charts.window import Window, stamp
from fleetops.dashboards.views.showing import explains_bad_windows, panel_named
from fleetops.fleets import notes
from fleetops.fleets.gates import fleet_known_to, on_the_fleet
from fleetops.record import log
from fleetops.record.figures import MAX_POINTS
from fleetops.thread.forms import LessonForm
from fleetops.thread.previewing import preview_or_publish
from fleetops.thread.wording import span
from fleetops.thread.writing import form_view

# By then the last sample is stored, so the figures stay as they were previewed.
SETTLED_S = 1


def watchers_who_write(request: HttpRequest, name: str, chart: str) -> None:
    on_the_fleet(Scope.METRICS)(request, name)
    notes.require_lesson(request.user, fleet_known_to(request, name))


@form_view
@explains_bad_windows
def lesson(request: HttpRequest, name: str, chart: str) -> HttpResponse:
    # A window's steps may straddle both of its ends.
    fleet, window = fleet_known_to(request, name), Window.asked(request.GET, most_steps=MAX_POINTS - 2)
    if window.until is None and request.method != "POST":
        return redirect(
            f"{request.path}?{window.query}&until={stamp(timezone.now().timestamp() - SETTLED_S)}"
        )
    panel = panel_named(Board(fleet, window).panels, chart)
    start = {
        "title": f"{panel.title} of {fleet}",
        "text": f"{panel.title} in the {span(window.span_s)} to {window.ends:%-d %B %Y, %H:%M} UTC.",
    }
    form = LessonForm(request.POST if request.method == "POST" else start)
    del form.fields["measured"]

    def draft(salt: str) -> log.Draft:
        note = replace(form.note(), distil=lambda current: distilled(panel, window, current.level))
        return notes.draft_lesson(request.user, fleet, note, salt)

    hint = "These figures are all that is published of the chart. Say below what you learned from it."
    return preview_or_publish(
        request, form, {"heading": "Write a lesson", "fleet": fleet, "warning": hint}, draft
    )
