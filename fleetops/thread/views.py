from dataclasses import dataclass
from typing import Any

from django.db.models import F, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, render
from django.views.decorators.http import require_safe

from fleetops.access.models import Scope
from fleetops.access.permissions import reach
from fleetops.fleets.models import Decision, Fleet
from fleetops.record.log import published
from fleetops.record.models import Entry

PAGE_LENGTH = 25


@dataclass(frozen=True)
class InForce:
    fleet: Fleet
    decision: Decision
    may_decide: bool


@require_safe
def thread(request: HttpRequest) -> HttpResponse:
    context = {"in_force": _in_force(request, list(Fleet.objects.live())), **_page(request, published())}
    return render(request, "thread/index.html", context)


@require_safe
def fleet(request: HttpRequest, name: str) -> HttpResponse:
    # A name can be used again after a removal; its page keeps the entries of every fleet that bore it.
    bearers = Fleet.objects.filter(name=name).order_by(F("removed_at").desc(nulls_first=True))
    if (latest := bearers.first()) is None:
        raise Http404
    entries = published().filter(body__fleet_id__in=bearers.values("id"))
    context = {"fleet": latest, "in_force": _in_force(request, [latest]), **_page(request, entries)}
    return render(request, "thread/fleet.html", context)


@require_safe
def entry(request: HttpRequest, seq: str) -> HttpResponse:
    shown = get_object_or_404(published(), seq=int(seq))
    decision = Decision.objects.filter(entry=shown).first()
    later = decision and decision.fleet.decisions.filter(entry_id__gt=shown.seq).order_by("entry_id").first()
    context = {
        "entry": shown,
        "cited": published().filter(seq__in=shown.content.get("cites", [])).reverse(),
        "replaces": published().filter(digest=shown.content.get("replaces")).first(),
        "replaced_by": later.entry if later else None,
    }
    return render(request, "thread/entry.html", context)


def _in_force(request: HttpRequest, fleets: list[Fleet]) -> list[InForce]:
    held = reach(request.user, Scope.DECIDE)
    return [
        InForce(each, each.decision_in_force(), each.id in held and not each.removed_at) for each in fleets
    ]


def _page(request: HttpRequest, entries: QuerySet[Entry]) -> dict[str, Any]:
    """Paged by entry number, so that a page does not shift as entries arrive."""
    if before := request.GET.get("before"):
        try:
            entries = entries.filter(seq__lt=int(before))
        except ValueError:
            raise Http404 from None
    found = list(entries[: PAGE_LENGTH + 1])
    older = found[PAGE_LENGTH - 1].seq if len(found) > PAGE_LENGTH else None
    return {"entries": found[:PAGE_LENGTH], "older": older, "paged": bool(before)}
