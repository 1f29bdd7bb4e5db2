"""Publishes each decision's outcome, once, a cycle after it has taken effect."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import numpy as np

from fleetops.errors import Refusal, try_each
from fleetops.fleets.models import Decision, Fleet
from fleetops.fleets.notes import Verdict
from fleetops.fleets.retention import KEPT_FOR
from fleetops.record import log
from fleetops.record.figures import Chart, Figure, Series, at_level
from fleetops.record.models import Kind
from fleetops.sizing import shapes
from fleetops.sizing.activity import Activity, activity_of
from fleetops.sizing.advice.advising import within_percent
from fleetops.sizing.advice.basis import spoken
from fleetops.sizing.advice.curves import points
from fleetops.sizing.cold_starts import publish_stored_starts
from fleetops.sizing.cycles import Cycle, one_cycle_from
from fleetops.sizing.hindsight import Hindsight, hindsight
from fleetops.sizing.judging import Cause, Figures, judge
from fleetops.sizing.measured import known_until
from fleetops.sizing.models import Check
from fleetops.sizing.refits import CAPACITY_FIELDS, last_refit

# A change of size is given this long to take effect, or this share of a shorter time.
SETTLING_S, SETTLING_SHARE = 300, 0.2
# Of the time to be checked: what must be known, and held by the decision, for a verdict.
ENOUGH = 0.8
# One that held for less of it, and predicted nothing, has no outcome.
FLEETING = 0.1
# Of its floor and ceiling.
SIZE_TOLERANCE = 0.1
CAUSES = {
    Cause.TRAFFIC: "The traffic changed: given the traffic that came, the model accounts for the miss.",
    Cause.MODEL: "The model was wrong: even given the traffic that came, it does not say what happened.",
    Cause.BOTH: "The traffic changed, and the model was wrong too: given that traffic, it still misses.",
    Cause.CONFIGURATION: "The configuration changed meanwhile, so the replicas were not those predicted for.",
    Cause.SIZE: "The fleet did not run at the size that was decided.",
}


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    text: str
    details: dict[str, Any]


def publish_outcomes(fleet: Fleet, now: datetime) -> None:
    def publish_if_due(decision: Decision) -> None:
        period = period_of(fleet, decision)
        if period.ends > now:
            return
        # An observed fleet's traffic may be imported days later.
        until = known_until(fleet, now)
        if (until and until >= period.ends) or period.ends < now - KEPT_FOR:
            _publish(fleet, decision, _finding(fleet, decision, period))

    unchecked = fleet.decisions.filter(checked=None, begins_at__lt=now).order_by("entry_id")
    try_each(unchecked.select_related("entry"), publish_if_due)
    publish_stored_starts(fleet, now)


def period_of(fleet: Fleet, decision: Decision) -> Cycle:
    length_s = fleet.cycle_s
    if decision.ends_at:
        length_s = min(length_s, (decision.ends_at - decision.begins_at).total_seconds())
    settled = decision.begins_at + timedelta(seconds=min(SETTLING_S, SETTLING_SHARE * length_s))
    cycle = one_cycle_from(fleet, settled.replace(microsecond=0))
    return replace(cycle, ends=min(cycle.ends, decision.ends_at or cycle.ends))


def _publish(fleet: Fleet, decision: Decision, finding: Finding | None) -> None:
    with log.appending():
        fleet.refresh_from_db()
        decision.entry.body.refresh_from_db()
        if Check.objects.filter(decision=decision).exists():
            return
        entry = None
        if finding and not decision.entry.body.redacted_by_id:
            details = {"checks": decision.entry_id, "verdict": finding.verdict.value, "cites": []}
            shown = at_level(
                fleet.level, finding.details.pop("figures", ()), finding.details.pop("charts", ())
            )
            draft = fleet.draft(Kind.OUTCOME, details | finding.details | shown, text=finding.text)
            # What is said of a withheld entry would give it away.
            entry = log.append(replace(draft, withheld=draft.withheld or not decision.entry.body.public))
        Check.objects.create(decision=decision, entry=entry)


def _finding(fleet: Fleet, decision: Decision, period: Cycle) -> Finding | None:
    stated = decision.entry.content.get("prediction") or {}
    held = _longest_held(fleet, decision, period)
    if decision.ends_at == decision.begins_at or period.seconds < shapes.SHORTEST_POINT_S:
        return None
    if held is None or held.seconds < max(FLEETING * period.seconds, shapes.SHORTEST_POINT_S):
        return Finding(Verdict.UNCLEAR, "It was replaced before it could be checked.", {}) if stated else None
    activity = activity_of(
        fleet, held.begins, held.ends, held.seconds / min(shapes.POINTS, held.seconds // 5)
    )
    if not activity.trace.total:
        why = "No request came" if activity.coverage >= ENOUGH else "Too little was measured"
        return Finding(Verdict.UNCLEAR, f"{why} in the time after it.", {"window": shapes.stated(held)})
    predicted, seen = Figures(stated.get("replicas"), stated.get("within_percent")), Hindsight()
    with suppress(Refusal):
        seen = hindsight(fleet, decision, predicted, activity)
    # Other series need not cover the time that the traffic does. Routers count a wait as its request ends.
    waits = activity.falling_behind if activity.source == "measured" else activity.late
    replicas = activity.replicas.mean if activity.knows(activity.replicas, ENOUGH) else None
    within = activity.within if activity.knows(waits, ENOUGH) else None
    actual = Figures(replicas and round(replicas, 2), within and within_percent(within))
    verdict, cause = judge(predicted, seen.replayed, actual)
    if activity.rough and cause == Cause.BOTH:
        # Means show that the target was missed, and not by how much.
        cause = Cause.TRAFFIC
    if verdict == Verdict.WRONG:
        cause = _plainer_cause(fleet, decision, held, activity) or seen.blame(cause)
    doubt = _doubt(held.seconds / period.seconds, activity, verdict)
    verdict, cause = (Verdict.UNCLEAR, None) if doubt else (verdict, cause)
    said = [doubt or _summary(verdict, predicted, actual, decision), CAUSES[cause] if cause else ""]
    said += [shapes.ROUGH] * activity.rough
    details = {"window": shapes.stated(held), "cause": cause and cause.value, "source": activity.source}
    details |= _evidence(fleet, activity, predicted, seen, actual)
    return Finding(verdict, " ".join(filter(None, said)), details)


def _longest_held(fleet: Fleet, decision: Decision, period: Cycle) -> Cycle | None:
    decisions = list(fleet.decisions.filter(begins_at__lt=period.ends).order_by("-begins_at", "-entry_id"))
    turns = {at for each in decisions for at in (each.begins_at, each.ends_at) if at}
    times = sorted({period.begins, period.ends, *(at for at in turns if period.begins < at < period.ends)})
    spells: list[Cycle] = []
    for begins, ends in pairwise(times):
        current = (each for each in decisions if each.begins_at <= begins < (each.ends_at or period.ends))
        if next(current, None) == decision:
            joined = spells and spells[-1].ends == begins
            spells.append(Cycle(spells.pop().begins if joined else begins, ends))
    return max(spells, key=lambda each: each.seconds, default=None)


def _plainer_cause(fleet: Fleet, decision: Decision, held: Cycle, activity: Activity) -> Cause | None:
    if (refit := last_refit(fleet, held.ends, CAPACITY_FIELDS)) and refit.seq > decision.entry_id:
        return Cause.CONFIGURATION
    ready = activity.ready.mean if activity.knows(activity.ready, ENOUGH) else None
    low, high = (1 - SIZE_TOLERANCE) * decision.floor, (1 + SIZE_TOLERANCE) * decision.ceiling
    return Cause.SIZE if ready is not None and not low <= ready <= high else None


def _doubt(held_share: float, activity: Activity, verdict: Verdict) -> str:
    if held_share < ENOUGH:
        return f"It held for only {held_share:.0%} of the time to be checked, and then another decision did."
    if activity.coverage < ENOUGH:
        return f"Only {activity.coverage:.0%} of the time after it was measured."
    if verdict == Verdict.UNCLEAR:
        return "The traffic is known, but not the queue times or the replicas that would check it."
    return ""


def _summary(verdict: Verdict, predicted: Figures, actual: Figures, decision: Decision) -> str:
    happened = []
    if actual.replicas is not None:
        happened.append(f"it ran on {actual.replicas:g} replica{'s' * (actual.replicas != 1)} on average")
    if actual.within_percent is not None:
        happened.append(
            f"{actual.within_percent:g}% of requests waited under {spoken(decision.queue_target_s)}"
        )
    if predicted:
        opening = "The prediction held" if verdict == Verdict.RIGHT else "The prediction missed"
    else:
        opening = (
            f"It predicted no figures, and {'kept' if verdict == Verdict.RIGHT else 'missed'} its target"
        )
    return f"{opening}: {', and '.join(happened)}."


def _evidence(
    fleet: Fleet, activity: Activity, predicted: Figures, seen: Hindsight, actual: Figures
) -> dict[str, Any]:
    columns = {"predicted": predicted, "replayed": seen.replayed, "actual": actual}
    figures = [Figure(shapes.COVERAGE, min(100, round(100 * activity.coverage, 1)), "%", activity.source)]
    if seen.work_percent is not None:
        figures.append(Figure("Work, against the traffic before", seen.work_percent, "%", activity.source))
    lines = {
        "Replicas": activity.replicas.means,
        "Replicas, simulated": seen.replicas,
        "Demand": activity.demand_replicas if activity.service_s.mean else None,
    }
    series = [
        Series(name, points(each))
        for name, each in lines.items()
        if each is not None and np.isfinite(each).any()
    ]
    times = shapes.clock_times(fleet, activity)
    charts = (
        [Chart("Size and demand", "replicas", activity.source, f"Time, {fleet.time_zone}", times, series)]
        if series
        else []
    )
    return {
        "comparison": {name: vars(each) for name, each in columns.items()},
        "figures": figures,
        "charts": charts,
    }
