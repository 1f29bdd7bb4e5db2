"""Each operation has a page that says what it will do, and does it when its button is pressed."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render

from fleetops import durations
from fleetops.access import throttles
from fleetops.dashboards.alerts import site_alerts
from fleetops.dashboards.top_keys import heaviest_keys
from fleetops.dashboards.views.base import watched
from fleetops.errors import Refusal
from fleetops.fleets import operations
from fleetops.fleets.controller.nodes import set_drained
from fleetops.fleets.models import Fleet, Node
from fleetops.fleets.snapshot import SiteSnapshot
from fleetops.fleets.url_rules import live_fleet
from fleetops.thread.views.write import form_view
from serving.router.metrics.key_activity import WINDOW_S

KEY_EFFECTS = {
    "throttle": "Its requests to this fleet beyond the rate get status 429, until the time is over.",
    "pause": "Its new requests to this fleet get status 429, until the time is over.",
    "resume": "It has only its own limits again.",
}
NODE_EFFECTS = {
    "drain": "It takes no new replica, and each that it has stops once another has taken its place.",
    "resume": "It takes replicas again.",
}
KEEPS_SIZE = " The fleet keeps the size that was decided."


class ThrottlePeriod(forms.CharField):
    def __init__(self, initial: str) -> None:
        super().__init__(label="For", initial=initial, help_text="Such as 90s, 30m or 12h.")

    def clean(self, value: Any) -> timedelta:
        try:
            return durations.parse(super().clean(value))
        except ValueError as fault:
            raise forms.ValidationError(f"{fault}.") from None


@form_view
def replica(request: HttpRequest, name: str, replica_id: str, action: str) -> HttpResponse:
    found = get_object_or_404((fleet := live_fleet(request, name)).replicas, id=replica_id)
    effect = operations.effect(found, action)

    def act(given: dict[str, Any]) -> str:
        operations.operate(request.user, found, action, given.get("period"))
        return f"The {action} of {found} is asked for. The control loop carries it out."

    fields: dict[str, forms.Field] = (
        {"period": ThrottlePeriod("15m")} if action == operations.Action.EJECT else {}
    )
    back = f"/dashboard/{name}/replicas/{found}/" * (fleet.id in watched(request))
    return _confirm(request, action, f"the replica {found} of {name}", effect + KEEPS_SIZE, fields, act, back)


@form_view
def key(request: HttpRequest, name: str, key_id: str, action: str) -> HttpResponse:
    fleet = live_fleet(request, name)
    if (found := throttles.key_on(fleet.id, key_id)) is None:
        raise Http404

    def act(given: dict[str, Any]) -> str:
        if action == "resume":
            return f"{throttles.lift(request.user, key_id, fleet.id)} has only its own limits again."
        restraint = throttles.restrain(request.user, key_id, fleet.id, given["period"], given.get("rate"))
        return f"{found} is {restraint}."

    fields: dict[str, forms.Field] = {} if action == "resume" else {"period": ThrottlePeriod("30m")}
    if action == "throttle":
        hint = _recent_rate(fleet, key_id) if fleet.id in watched(request) else ""
        fields = {
            "rate": forms.IntegerField(label="Requests a minute", min_value=1, help_text=hint),
            **fields,
        }
    back = f"/dashboard/{name}/usage/?range=1h" * (fleet.id in watched(request))
    subject = f"the key {found}{f' ({found.label})' * bool(found.label)} of {found.user}, on {name}"
    return _confirm(request, action, subject, KEY_EFFECTS[action], fields, act, back)


@form_view
def node(request: HttpRequest, node: str, action: str) -> HttpResponse:
    get_object_or_404(Node, name=node)

    def act(_: dict[str, Any]) -> str:
        set_drained(request.user, node, drained=action == "drain")
        return NODE_EFFECTS[action]

    back = f"/nodes/{node}/" * watched(request).everywhere
    is_last = action == "drain" and not Node.objects.filter(drained=False, lost=False).exclude(name=node)
    effect = NODE_EFFECTS[action] + " No other node takes replicas, so none can move, or start." * is_last
    return _confirm(request, action, f"the node {node}", effect, {}, act, back)


def _recent_rate(fleet: Fleet, key_id: str) -> str:
    own = next((each for each in heaviest_keys(fleet, most=None) if each.key.id == key_id), None)
    return f"In the last {WINDOW_S} s it sent {own.arrivals_a_minute:,.0f} a minute." if own else ""


def _confirm(
    request: HttpRequest,
    action: str,
    subject: str,
    effect: str,
    fields: dict[str, forms.Field],
    act: Callable[[dict[str, Any]], str],
    back: str,
) -> HttpResponse:
    """`back` is empty for an operator who may not see the dashboard."""
    form = forms.Form(request.POST if request.method == "POST" else None)
    form.fields = fields
    if form.is_valid():
        try:
            messages.success(request, act(form.cleaned_data))
            return redirect(back or request.path)
        except Refusal as refusal:
            form.add_error(None, str(refusal))
    context = {
        "action": action.capitalize(),
        "subject": subject,
        "effect": effect,
        "form": form,
        "back": back,
        "concerns": list(site_alerts(SiteSnapshot())),
    }
    return render(request, "dashboards/operate.html", context, status=400 if form.errors else 200)
