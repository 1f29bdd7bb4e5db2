"""The form in which staff log a decision."""

from typing import cast

from django import forms
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_http_methods

from fleetops.access.models import Scope, User
from fleetops.access.permissions import require
from fleetops.errors import Refusal
from fleetops.fleets import decisions
from fleetops.fleets.models import Fleet


class DecisionForm(forms.Form):
    fixed = forms.IntegerField(label="Replicas", min_value=0, max_value=decisions.MAX_REPLICAS)
    why = forms.CharField(
        label="Why",
        widget=forms.Textarea({"rows": 8}),
        help_text="What you saw, and what you expect now. Write for whoever inherits the fleet.",
    )
    cite = forms.RegexField(
        r"\A(?:[\s,#]|[0-9])*\Z",
        label="Evidence",
        required=False,
        max_length=1000,
        help_text="Optional: the numbers of entries that this rests on, such as 4, 7.",
        error_messages={"invalid": "Give entry numbers, such as 4, 7."},
    )
    replacing = forms.IntegerField(widget=forms.HiddenInput, required=False)

    def proposal(self) -> decisions.Proposal:
        cites = self.cleaned_data["cite"].replace(",", " ").replace("#", " ").split()
        return decisions.Proposal(self.cleaned_data["fixed"], self.cleaned_data["why"], [*map(int, cites)])


@never_cache
@require_http_methods(["GET", "HEAD", "POST"])
def decide(request: HttpRequest, name: str) -> HttpResponse:
    fleet = get_object_or_404(Fleet.objects.live(), name=name)
    require(request.user, Scope.DECIDE, fleet.id)
    in_force = fleet.decision_in_force()
    form = DecisionForm(initial={"fixed": in_force.floor, "replacing": in_force.entry_id})
    if request.method == "POST":
        data = request.POST.copy()
        form = DecisionForm(data)
        try:
            if form.is_valid():
                author, seen = cast(User, request.user), form.cleaned_data["replacing"]
                return redirect(
                    "entry", decisions.decide(author, fleet, form.proposal(), replacing=seen).entry_id
                )
        except Refusal as refusal:
            form.add_error(None, str(refusal))
            if isinstance(refusal, decisions.Overtaken):
                # The author has now been told, so sending again replaces the newer decision.
                in_force = fleet.decision_in_force()
                data["replacing"] = str(in_force.entry_id)
    context = {"fleet": fleet, "decision": in_force, "form": form}
    return render(request, "thread/decide.html", context, status=400 if form.is_bound else 200)
