"""The pages on which people add to the record."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from django.conf import settings
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_http_methods

from fleetops.access.headers import CSP_HEADER, standalone_page_csp
from fleetops.access.permissions import author_of
from fleetops.errors import Refusal
from fleetops.fleets import decisions
from fleetops.fleets.entries import notes, redaction
from fleetops.fleets.models import Fleet
from fleetops.fleets.proposals import Cancellation, Proposal
from fleetops.fleets.url_rules import fleet_known_to
from fleetops.record import log
from fleetops.record.models import Kind
from fleetops.record.visibility import Reader
from fleetops.sizing.advice.runs import advice_in
from fleetops.thread import advice_report as reporting
from fleetops.thread import forms
from fleetops.thread.pages.annotations import annotate_one
from fleetops.thread.pages.current_decision import current_decisions
from fleetops.thread.views import advice_panel
from fleetops.thread.views.preview import preview_or_publish

form_view = require_http_methods(["GET", "HEAD", "POST"])
Form = TypeVar("Form", bound=forms.EntryForm)
RESPONSES: dict[Kind, tuple[type[forms.NoteForm], str]] = {
    Kind.REPLY: (forms.NoteForm, "Reply"),
    Kind.CORRECTION: (forms.NoteForm, "Write a correction"),
    Kind.OUTCOME: (forms.OutcomeForm, "Give your verdict"),
}


@form_view
def decide(request: HttpRequest, name: str) -> HttpResponse:
    actor, fleet = request.user, fleet_known_to(request, name)
    in_force = fleet.decision_in_force()
    form = _form(
        request,
        forms.DecisionForm,
        fixed=in_force.floor,
        ceiling=in_force.ceiling if in_force.ceiling > in_force.floor else None,
        queue_target=f"{in_force.queue_target_s:g}",
        replacing=fleet.latest_decision().entry_id,
    )
    context = {
        "heading": "Log a decision",
        "fleet": fleet,
        "publish": "Publish" + " and resize" * (fleet.backend.routed_here),
    }
    context |= {"standing": current_decisions(Reader.of(actor), name), "deciding": [fleet.id]}
    panel = advice_panel.AdvicePanel(request, fleet)
    if typed := panel.act():
        # Not sent yet, so nothing in it is an error.
        form = forms.DecisionForm(initial=typed)
    context |= panel.context

    def proposal() -> Proposal:
        typed = form.proposal()
        # Once its author has changed the size or a figure, the prediction is theirs.
        return typed if decisions.is_advised(fleet, typed) else replace(typed, advice="")

    def refused(refusal: Refusal) -> None:
        if isinstance(refusal, decisions.Overtaken):
            # The author has now been told, so sending again replaces the newer decision.
            form.carry(replacing=fleet.latest_decision().entry_id)

    return _preview_or_log(request, fleet, form, context, proposal, refused)


@form_view
def cancel(request: HttpRequest, name: str, seq: str) -> HttpResponse:
    fleet, form = fleet_known_to(request, name), _form(request, forms.CancellationForm)
    decision, reader = get_object_or_404(fleet.decisions, entry=int(seq)), Reader.of(request.user)
    context = {
        "heading": "Cancel a scheduled decision",
        "fleet": fleet,
        "target": annotate_one(reader, reader.show(decision.entry.body)),
        "standing": current_decisions(reader, name),
        "publish": "Publish and cancel it",
    }
    return _preview_or_log(
        request,
        fleet,
        form,
        context,
        lambda: Cancellation([decision.entry_id], form.cleaned_data["why"], form.cleaned_data["cite"]),
    )


def _preview_or_log(
    request: HttpRequest,
    fleet: Fleet,
    form: forms.EntryForm,
    context: dict[str, Any],
    asked: Callable[[], Proposal | Cancellation],
    refused: Callable[[Refusal], None] = lambda refusal: None,
) -> HttpResponse:
    def draft(salt: str) -> log.Draft:
        replacing = form.cleaned_data.get("replacing")
        drafted = decisions.draft_decision(request.user, fleet, asked(), replacing, salt)
        if fleet.own_key_required:
            context["signing_command"] = _signing_command(fleet, asked(), replacing)
        return drafted

    return preview_or_publish(
        request, form, context, draft, partial(decisions.log_decision, request.user, fleet), refused
    )


@form_view
def advice(request: HttpRequest, name: str, number: str) -> HttpResponse:
    """The part of the decision form that htmx refreshes."""
    fleet = fleet_known_to(request, name)
    panel = advice_panel.AdvicePanel(request, fleet, get_object_or_404(fleet.consultations, id=number))
    return render(request, "thread/advice_result.html", panel.context | {"fleet": fleet})


@form_view
def report(request: HttpRequest, name: str, number: str) -> HttpResponse:
    fleet = fleet_known_to(request, name)
    if not (given := advice_in(get_object_or_404(fleet.consultations, id=number))):
        raise Http404
    policy = {CSP_HEADER: standalone_page_csp(reporting.stylesheet())}
    return HttpResponse(reporting.report(given, fleet.name), headers=policy)


def may_write_lesson(request: HttpRequest, name: str) -> None:
    notes.require_lesson(request.user, fleet_known_to(request, name))


@form_view
def lesson(request: HttpRequest, name: str) -> HttpResponse:
    fleet, form = fleet_known_to(request, name), _form(request, forms.LessonForm)
    context = {"heading": "Write a lesson", "fleet": fleet}
    return preview_or_publish(
        request, form, context, lambda salt: notes.draft_lesson(request.user, fleet, form.note(), salt)
    )


@form_view
def release(request: HttpRequest, name: str) -> HttpResponse:
    fleet, form = fleet_known_to(request, name), _form(request, forms.ReleaseForm)
    context = {
        "heading": "Release withheld entries",
        "fleet": fleet,
        "warning": "Released entries become readable by anyone. A release cannot be undone.",
    }
    return preview_or_publish(
        request,
        form,
        context,
        lambda salt: redaction.draft_release(
            request.user, fleet, form.cleaned_data["entries"], form.cleaned_data["why"], salt
        ),
    )


def may_respond(request: HttpRequest, seq: str, kind: Kind) -> None:
    readable = Reader.of(author_of(request.user)).readable()
    notes.require_response(request.user, kind, get_object_or_404(readable, entry=int(seq)))


@form_view
def respond(request: HttpRequest, seq: str, kind: Kind) -> HttpResponse:
    reader = Reader.of(request.user)
    target = get_object_or_404(reader.readable(), entry=int(seq))
    form_class, heading = RESPONSES[kind]
    form, context = (
        _form(request, form_class),
        {"heading": heading, "target": annotate_one(reader, reader.show(target))},
    )
    return preview_or_publish(
        request,
        form,
        context,
        lambda salt: notes.draft_response(request.user, kind, int(seq), form.note(), salt),
    )


@form_view
def redact(request: HttpRequest, seq: str) -> HttpResponse:
    reader, form = Reader.of(request.user), _form(request, forms.RedactionForm)
    context = {
        "heading": "Redact an entry",
        "target": annotate_one(reader, reader.show(get_object_or_404(reader.listed(), entry=int(seq)))),
        "publish": "Delete the body permanently",
        "warning": (
            "The entry's body is permanently deleted from this site and from later exports. Copies "
            "that others have made are not affected."
        ),
    }
    return preview_or_publish(
        request,
        form,
        context,
        lambda salt: redaction.draft_redaction(request.user, int(seq), form.cleaned_data["why"], salt),
    )


def _form(request: HttpRequest, form_class: type[Form], **initial: Any) -> Form:
    return form_class(request.POST) if request.method == "POST" else form_class(initial=initial)


def _signing_command(fleet: Fleet, asked: Proposal | Cancellation, replacing: int | None) -> str:
    flags = asked.flags() + ([f"--replacing={replacing}"] if replacing else [])
    return shlex.join(["fleetops", "decide", fleet.name, "--site", settings.PUBLIC_URL, *flags]) + (
        " --key ~/.ssh/id_ed25519"
    )
