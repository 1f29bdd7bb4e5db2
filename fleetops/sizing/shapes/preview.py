"""What the site would publish if a fleet's stored traffic were changed."""

from dataclasses import dataclass
from datetime import datetime

from fleetops.fleets.models import Fleet
from fleetops.sizing.cycles import Cycle
from fleetops.sizing.models import RevisionReason, Shape
from fleetops.sizing.outcomes.findings import period_of
from fleetops.sizing.shapes.planner import NoShape, PlannedShape, ShapePlanner, unpublished_cycles
from fleetops.sizing.traffic import changes, store
from fleetops.sizing.traffic.changes import TrafficEdit
from fleetops.sizing.traffic.history import known_until
from fleetops.sizing.traffic.stored_starts import changes_starts


@dataclass(frozen=True)
class Forecast:
    new_shapes: list[Cycle]
    # Entry numbers: of shapes, and of the decisions whose outcomes would be checked again.
    superseded: list[int]
    withdrawn: list[int]
    checked_again: list[int]
    # The decisions that would be checked for the first time.
    checked: list[int]
    changes_cold_starts: bool


def forecast(fleet: Fleet, edit: TrafficEdit, change: RevisionReason, now: datetime) -> Forecast:
    changed, decisions = dict[int, Shape](), set[int]()
    for span in edit.spans:
        for shapes, reason in changes.affected_shapes(fleet, span, change):
            for shape in shapes.select_related("entry__body"):
                noted = changed.setdefault(shape.id, shape)
                noted.change = max(noted.change, reason)
        decisions.update(
            changes.affected_checks(fleet, span).exclude(entry=None).values_list("pk", flat=True)
        )
    with store.previewing(edit):
        planner, known = ShapePlanner(fleet, now), known_until(fleet, now)
        new = [cycle for cycle in unpublished_cycles(fleet, now) if planner.first(cycle)]
        plans = [
            (each, planner.revised(each)) for each in changed.values() if planner.traffic_is_complete(each)
        ]
    corrected = [(shape, plan) for shape, plan in plans if isinstance(plan, PlannedShape)]
    new += [plan.cycle for shape, plan in corrected if shape.withdrawn]
    return Forecast(
        sorted(new, key=lambda each: each.begins),
        sorted(shape.entry_id for shape, _ in corrected if not shape.withdrawn),
        sorted(shape.entry_id for shape, plan in plans if plan is NoShape.WITHDRAWN and shape.entry.content),
        sorted(decisions),
        _first_checked(fleet, known_until(fleet, now), known),
        changes_starts(fleet, edit),
    )


def _first_checked(fleet: Fleet, known_before: datetime | None, known: datetime | None) -> list[int]:
    """An outcome waits until the fleet's traffic is known up to the end of the time that it checks."""
    if not known or known == known_before:
        return []
    waiting = fleet.decisions.filter(checked=None, begins_at__lt=known).order_by("entry_id")
    return [each.entry_id for each in waiting if period_of(fleet, each).ends <= known]
