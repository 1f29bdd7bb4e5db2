"""Keeps a fleet's `Shape` rows consistent with its shape entries."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

from fleetops.fleets.models import Fleet
from fleetops.record.models import Entry
from fleetops.sizing.models import RevisionReason, Shape

# Version 0.1.0 published shapes in this unit.
RETIRED_UNIT = "% of the first peak"


def update_shape_rows(fleet: Fleet, entry: Entry, body: Mapping[str, Any], **unpublished: Any) -> None:
    settled = {"change": RevisionReason.NONE, "changed_at": None}
    if body.get("withdrawn"):
        fleet.shapes.filter(entry__in=body["supersedes"]).update(withdrawn=True, **settled)
        return
    began_at, ended_at = _times_in(body["window"])
    since, until = _times_in(body["baseline"]) if "baseline" in body else (None, None)
    overlapping = fleet.shapes.filter(began_at__lt=ended_at, ended_at__gt=began_at)
    overlapping.filter(withdrawn=True).delete()
    row = {"ended_at": ended_at, "entry": entry, "baseline_began_at": since, "baseline_ended_at": until}
    fleet.shapes.update_or_create(began_at=began_at, defaults=row | settled | unpublished)


def restore_shape_rows(fleet: Fleet, entry: Entry, body: Mapping[str, Any]) -> None:
    """Updates the rows for an entry taken from a copy of the record, which lacks the unpublished fields."""
    since, until = _times_in(body["window"])
    stored = fleet.traffic.imported(since, until).exists()
    change = RevisionReason.UPGRADE if in_retired_unit(body) else RevisionReason.NONE
    update_shape_rows(
        fleet, entry, body, peak_rate=0, imported_digest=Shape.UNKNOWN if stored else "", change=change
    )


def in_retired_unit(body: Mapping[str, Any]) -> bool:
    return any(each["unit"] == RETIRED_UNIT for each in body.get("figures", ()))


def _times_in(window: Mapping[str, Any]) -> tuple[datetime, datetime]:
    return datetime.fromisoformat(window["from"]), datetime.fromisoformat(window["until"])
