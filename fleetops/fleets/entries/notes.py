"""Drafts and logs what people write besides decisions: lessons, replies, corrections and outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from django.db import models
from django.utils import timezone

from fleetops.access.models import Scope
from fleetops.access.permissions import Actor, author_of, permitted_fleets, require
from fleetops.errors import Refusal
from fleetops.fleets.metrics import rollups
from fleetops.fleets.metrics.retention import KEPT_FOR, finest_kept_s
from fleetops.fleets.models import Fleet
from fleetops.record import log
from fleetops.record.figures import Chart, Figure, Series, at_level
from fleetops.record.models import Body, Entry, Kind, Relation
from fleetops.record.text import checked_cites, checked_line, checked_text
from fleetops.record.visibility import Reader
from fleetops.times import rfc3339

MAX_TITLE_LENGTH = 120
# How each kind of response names the entry that it is about.
RELATIONS = {
    Kind.REPLY: Relation.REPLIES_TO,
    Kind.CORRECTION: Relation.CORRECTS,
    Kind.OUTCOME: Relation.CHECKS,
}
POINTS = 48
# A rollup that straddles two points goes to the first, so each point needs several to be accurate.
ROLLUPS_PER_POINT = 8
SHORTEST = timedelta(minutes=5)


class Verdict(models.TextChoices):
    RIGHT = "right", "It turned out right"
    WRONG = "wrong", "It turned out wrong"
    UNCLEAR = "unclear", "It cannot be said"


@dataclass(frozen=True)
class Note:
    text: str
    cites: Sequence[int] = ()
    title: str = ""
    verdict: str = ""
    # Attaches the fleet's measurements from this length of time, up to `until` or now.
    measured: timedelta | None = None
    until: datetime | None = None
    # Or attaches the figures that this returns, which `at_level` must already have filtered.
    attach: Callable[[Fleet], dict[str, Any]] | None = None


def require_lesson(actor: Actor, fleet: Fleet) -> None:
    require(
        actor, Scope.DECIDE if fleet.id in permitted_fleets(actor, Scope.DECIDE) else Scope.REPLY, fleet.id
    )


def may_respond(actor: Actor, kind: Kind, target: Body) -> bool:
    return target.fleet_id in permitted_fleets(actor, _scope_to_respond(actor, kind, target))


def require_response(actor: Actor, kind: Kind, target: Body) -> None:
    require(actor, _scope_to_respond(actor, kind, target), target.fleet_id)


def _scope_to_respond(actor: Actor, kind: Kind, target: Body) -> Scope:
    """With `decide`, one may respond in any way. With `reply`, one may reply, and correct oneself."""
    corrects_own = kind == Kind.CORRECTION and target.author == author_of(actor).username
    decides = target.fleet_id in permitted_fleets(actor, Scope.DECIDE)
    return Scope.REPLY if not decides and (kind == Kind.REPLY or corrects_own) else Scope.DECIDE


def draft_lesson(actor: Actor, fleet: Fleet, note: Note, salt: str = "") -> log.Draft:
    require_lesson(actor, fleet)
    fleet.refresh_from_db()
    details = {"title": checked_line(note.title, "The title", MAX_TITLE_LENGTH)}
    return _draft(actor, Kind.LESSON, fleet, note, details, salt)


def draft_response(actor: Actor, kind: Kind, seq: int, note: Note, salt: str = "") -> log.Draft:
    target = Reader.of(actor).readable().filter(entry__seq=seq).first()
    if target is None:
        raise Refusal(f"There is no entry {seq} that {actor} may read. The thread shows each entry's number.")
    require_response(actor, kind, target)
    details: dict[str, Any] = {RELATIONS[kind].value: seq}
    if kind == Kind.OUTCOME:
        if target.kind != Kind.DECISION:
            raise Refusal(f"An outcome checks a decision, and entry {seq} is not one.")
        if note.verdict not in Verdict.values:
            raise Refusal(f"An outcome's verdict is one of {', '.join(Verdict.values)}.")
        details["verdict"] = note.verdict
    draft = _draft(actor, kind, Fleet.objects.filter(id=target.fleet_id).first(), note, details, salt)
    # A public response would reveal what the withheld entry says.
    return replace(draft, withheld=draft.withheld or not target.public)


def write_lesson(actor: Actor, fleet: Fleet, note: Note) -> Entry:
    with log.drafting(lambda: draft_lesson(actor, fleet, note)) as draft:
        return log.append(draft)


def respond(actor: Actor, kind: Kind, seq: int, note: Note) -> Entry:
    with log.drafting(lambda: draft_response(actor, kind, seq, note)) as draft:
        return log.append(draft)


def _draft(
    actor: Actor, kind: Kind, fleet: Fleet | None, note: Note, details: dict[str, Any], salt: str
) -> log.Draft:
    author, text = author_of(actor), checked_text(note.text, "The text")
    details["cites"] = checked_cites(note.cites)
    if fleet is None:
        return log.Draft(log.compose(kind, details, author=author, text=text, salt=salt))
    if note.measured or note.attach:
        require(actor, Scope.METRICS, fleet.id)
    if note.measured:
        details |= summarize_measurements(fleet, note.measured, note.until)
    elif note.attach:
        details |= note.attach(fleet)
    return fleet.draft(kind, details, author=author, text=text, salt=salt)


def summarize_measurements(fleet: Fleet, span: timedelta, until: datetime | None = None) -> dict[str, Any]:
    """Returns the `figures`, `charts` and `window` of an entry's body, as the fleet's level allows."""
    if not SHORTEST <= span <= KEPT_FOR:
        raise Refusal(f"Measurements can cover from {SHORTEST.seconds // 60}m to {KEPT_FOR.days}d.")
    now = timezone.now()
    end = min(now, max(now - KEPT_FOR, until or now)).replace(microsecond=0)
    # Where the samples have expired, the period must end at a rollup's edge.
    end -= timedelta(seconds=end.timestamp() % (finest_kept_s(end.timestamp()) or 1))
    start, step = end - span, span / POINTS
    edges = [start.timestamp() + index * step.total_seconds() for index in range(POINTS + 1)]
    coarsest_s = max(step.total_seconds() / ROLLUPS_PER_POINT, finest_kept_s(edges[0]))
    total = rollups.sum_of(points := rollups.totals_by_step(fleet.id, edges, coarsest_s))
    utilization = [_rounded(each.utilization_percent) for each in points]
    known = [value for value in utilization if value is not None]
    if not known:
        raise Refusal(
            f"No replica of {fleet} was measured in that time. Choose a longer time, or attach nothing."
        )
    coverage = _rounded(min(100, 100 * total.heard_s / span.total_seconds()))
    figures = [
        Figure("Mean utilization", _rounded(total.utilization_percent) or 0, "% of capacity", "measured"),
        Figure("Peak utilization", max(known), "% of capacity", "measured"),
        Figure("Time covered", coverage or 0, "%", "measured"),
        Figure("Requests", total.requests, "requests", "measured"),
    ]
    pattern = "%d %b %H:%M" if span > timedelta(days=1) else "%H:%M" if step.seconds >= 60 else "%H:%M:%S"
    times = [f"{start + index * step:{pattern}}" for index in range(POINTS)]

    def chart(title: str, unit: str, values: Sequence[float | None]) -> Chart:
        return Chart(title, unit, "measured", "Time, UTC", times, [Series(title, values)])

    rates = [each.rate(each.requests, 60) for each in points]
    charts = [
        chart("Utilization", "% of capacity", utilization),
        chart("Traffic", "requests a minute", [rate and round(rate, 2) for rate in rates]),
    ]
    window = {"from": rfc3339(start), "until": rfc3339(end)}
    return {"window": window, **at_level(fleet.level, figures, charts)}


def _rounded(percent: float | None) -> float | None:
    return None if percent is None else float(f"{percent:.3g}")
