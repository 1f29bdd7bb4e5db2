"""Forecasts what the site would publish after an edit to a fleet's imported traffic, for a dry run."""

from datetime import datetime
from typing import Any

from django.utils import timezone

from fleetops.fleets.models import Fleet
from fleetops.sizing.cycles import stated
from fleetops.sizing.models import RevisionReason, Shape
from fleetops.sizing.outcomes.findings import period_of
from fleetops.sizing.shapes.planner import NoShape, PlannedShape, ShapePlanner, unpublished_cycles
from fleetops.sizing.traffic import changes, store
from fleetops.sizing.traffic.changes import TrafficEdit
from fleetops.sizing.traffic.history import known_until
from fleetops.sizing.traffic.stored_starts import changes_starts


def forecast(fleet: Fleet, edit: TrafficEdit, change: RevisionReason) -> dict[str, Any]:
    """Returns the `would_publish` field of a dry run. Shapes and decisions are given by entry number."""
    now = timezone.now()
    changed, decisions = dict[int, Shape](), set[int]()
    for span in edit.spans:
        for shapes, reason in changes.affected_shapes(fleet, span, change):
            for shape in shapes.select_related("entry__body"):
                noted = changed.setdefault(shape.id, shape)
                noted.change = max(noted.change, reason)
        checks = changes.affected_checks(fleet, span).exclude(entry=None)
        decisions.update(checks.values_list("pk", flat=True))
    with store.previewing(edit):
        planner, known = ShapePlanner(fleet, now), known_until(fleet, now)
        new = [cycle for cycle in unpublished_cycles(fleet, now) if planner.first(cycle)]
        complete = filter(planner.traffic_is_complete, changed.values())
        plans = [(each, planner.revised(each)) for each in complete]
    corrected = [(shape, plan) for shape, plan in plans if isinstance(plan, PlannedShape)]
    new += [plan.cycle for shape, plan in corrected if shape.withdrawn]
    withdrawn = [shape for shape, plan in plans if plan is NoShape.WITHDRAWN and shape.entry.content]
    return {
        "new_shapes": [stated(each) for each in sorted(new, key=lambda each: each.begins)],
        "superseded_shapes": sorted(shape.entry_id for shape, _ in corrected if not shape.withdrawn),
        "withdrawn_shapes": sorted(shape.entry_id for shape in withdrawn),
        "decisions_checked_again": sorted(decisions),
        "decisions_checked": _first_checked(fleet, known_until(fleet, now), known),
        "cold_starts": changes_starts(fleet, edit),
    }


def _first_checked(fleet: Fleet, known_before: datetime | None, known: datetime | None) -> list[int]:
    """Returns the unchecked decisions whose period would now have complete traffic."""
    if not known or known == known_before:
        return []
    waiting = fleet.decisions.filter(checked=None, begins_at__lt=known).order_by("entry_id")
    return [each.entry_id for each in waiting if period_of(fleet, each).ends <= known]
