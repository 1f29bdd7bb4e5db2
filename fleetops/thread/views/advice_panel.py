"""Advice within the decision form. Its buttons post the whole form, so nothing that was typed is lost."""

import re
from dataclasses import asdict
from typing import Any

from django import forms
from django.http import HttpRequest
from kombu.exceptions import OperationalError
from redis import RedisError

from fleetops.access.models import Scope
from fleetops.access.permissions import reach
from fleetops.celery import app
from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.sizing.advice import messages
from fleetops.sizing.advice.options import CYCLES, RANGES, AdviceOptions
from fleetops.sizing.advice.results import Advice, Option
from fleetops.sizing.advice.runs import advice_in, fault_in
from fleetops.sizing.models import Consultation
from fleetops.thread.advice_report import plans_context

TASK = "fleetops.sizing.tasks.advise"


def _option_field(
    kind: type[forms.IntegerField], name: str, label: str, otherwise: str
) -> forms.IntegerField:
    least, most = RANGES[name]
    widget = forms.NumberInput(
        {"placeholder": otherwise} | ({"step": "any"} if kind is forms.FloatField else {})
    )
    return kind(label=label, min_value=least, max_value=most, required=False, widget=widget)  # type: ignore[arg-type]


class AdviceForm(forms.Form):
    prefix = "advice"
    scale = _option_field(forms.FloatField, "scale", "Traffic multiplier", "1")
    max_replicas = _option_field(forms.IntegerField, "max_replicas", "Maximum replicas", "no limit")
    price = _option_field(forms.FloatField, "price", "Price per replica-hour", "2")
    cycles = _option_field(forms.IntegerField, "cycles", "Cycles to replay", str(CYCLES))


class AdvicePanel:
    def __init__(self, request: HttpRequest, fleet: Fleet, consultation: Consultation | None = None) -> None:
        self._request, self._fleet = request, fleet
        self._question = AdviceForm(request.POST or None)
        number = re.fullmatch("[0-9]{1,15}", request.POST.get("consultation", ""))
        self._consultation = fleet.consultations.filter(id=number[0]).first() if number else consultation

    @property
    def context(self) -> dict[str, Any]:
        context = {"question": self._question, "consultation": self._consultation}
        if not self._consultation:
            return context
        advice = advice_in(self._consultation)
        may_see_report = self._fleet.id in reach(self._request.user, Scope.METRICS)
        told = {"fault": fault_in(self._consultation), "may_see_report": may_see_report}
        return context | told | (plans_context(advice) if advice else {})

    def act(self) -> dict[str, Any] | None:
        """What the decision's fields now hold, if one of the panel's buttons was pressed."""
        typed = self._request.POST.dict()
        if not typed.keys() & {"advise", "use", "refresh"}:
            return None
        if "advise" in typed and self._question.is_valid():
            self._ask(typed.get("queue_target", ""))
        advice = self._consultation and advice_in(self._consultation)
        chosen = [each for each in advice.options if each.plan == typed.get("use")] if advice else []
        # A preview that was shown before no longer stands.
        return (
            typed
            | {"previewed": ""}
            | (_decision_fields(typed, advice, chosen[0]) if advice and chosen else {})
        )

    def _ask(self, queue_target: str) -> None:
        given = {name: value for name, value in self._question.cleaned_data.items() if value is not None}
        try:
            question = AdviceOptions(
                **given, queue_target_s=forms.FloatField(required=False).clean(queue_target)
            )
        except (Refusal, forms.ValidationError):
            self._question.add_error(None, "The queue-time target below must be from 0.001 to 3600 seconds.")
            return
        self._consultation = self._fleet.consultations.create(question=asdict(question))
        try:
            app.send_task(TASK, [self._consultation.id], ignore_result=True, retry=False)
        except (OperationalError, RedisError):
            self._consultation.fault = (
                "Cannot start the simulation: Redis is unreachable. "
                f"Run `fleetops advise {self._fleet.name}` in a terminal."
            )
            self._consultation.save()


def _decision_fields(typed: dict[str, Any], advice: Advice, option: Option) -> dict[str, Any]:
    """Replaces what advice wrote before, and keeps what the author wrote."""
    proposal = messages.proposal(advice, option)
    written = set(typed.get("advised", "").splitlines())

    def own_lines(field: str) -> list[str]:
        return [line for line in typed.get(field, "").splitlines() if line not in written]

    cited = [*typed.get("cite", "").replace(",", " ").split(), *map(str, proposal.cites)]
    return {
        "fixed": option.floor,
        "ceiling": None if option.size.fixed else option.ceiling,
        "queue_target": f"{proposal.queue_target_s:g}",
        "why": "\n\n".join(filter(None, ["\n".join(own_lines("why")).strip(), proposal.why])),
        "rejected": "\n".join([*own_lines("rejected"), *proposal.rejected]),
        "expect_replicas": proposal.expected_replicas,
        "expect_within": proposal.expected_within_percent,
        "advice_id": proposal.advice,
        "cite": ", ".join(dict.fromkeys(cited)),
        "advised": "\n".join([proposal.why, *proposal.rejected]),
    }
