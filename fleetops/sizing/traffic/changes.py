"""Writes an edit to a fleet's imported traffic, and flags the shapes and outcomes that depend on it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

import numpy as np
from django.db import transaction
from django.db.models import F, QuerySet
from django.db.models.functions import Greatest
from django.utils import timezone

from fleetops.fleets.models import Fleet, Traffic
from fleetops.sizing.models import CheckedDecision, RevisionReason, Shape, TrafficVersion
from fleetops.sizing.traffic.hours import Seconds

BATCH = 200
# An outcome depends on up to this many cycles of traffic, from its decision's start.
CYCLES_CHECKED = 2
Span = tuple[datetime, datetime]


@dataclass(frozen=True)
class TrafficEdit:
    # The new content of each changed hour. None deletes the hour.
    hours: dict[datetime, bytes | None]
    # The periods whose traffic changes, in order.
    spans: list[Span]


@contextmanager
def locked(fleet: Fleet) -> Iterator[None]:
    """Opens a transaction in which nobody else can change the fleet's imported traffic."""
    with transaction.atomic():
        Fleet.objects.select_for_update(no_key=True).get(id=fleet.id)
        yield


def version(fleet: Fleet) -> int:
    return TrafficVersion.objects.filter(fleet=fleet).values_list("number", flat=True).first() or 0


def apply(fleet: Fleet, edit: TrafficEdit, change: RevisionReason) -> None:
    """Writes the edit. The caller must be inside `locked`."""
    row = partial(Traffic, fleet=fleet, source=Traffic.Source.IMPORTED)
    Traffic.objects.bulk_create(
        [row(started_at=at, packed=packed) for at, packed in edit.hours.items() if packed],
        batch_size=BATCH,
        update_conflicts=True,
        unique_fields=["fleet", "source", "started_at"],
        update_fields=["packed"],
    )
    emptied = (at for at, packed in edit.hours.items() if packed is None)
    while batch := list(islice(emptied, BATCH)):
        fleet.traffic.imported().filter(started_at__in=batch).delete()
    TrafficVersion.objects.update_or_create(fleet=fleet, defaults={"number": version(fleet) + 1})
    for span in edit.spans:
        for shapes, reason in affected_shapes(fleet, span, change):
            shapes.update(change=Greatest(F("change"), reason.value), changed_at=timezone.now())
        affected_checks(fleet, span).update(outdated=True)


def affected_shapes(
    fleet: Fleet, span: Span, change: RevisionReason
) -> Iterator[tuple[QuerySet[Shape], RevisionReason]]:
    """Yields the shapes whose baseline overlaps the span, then those whose cycle does, each with a reason."""
    since, until = span
    as_baseline = fleet.shapes.filter(baseline_began_at__lt=until, baseline_ended_at__gt=since)
    yield as_baseline, RevisionReason.BASELINE
    yield fleet.shapes.filter(began_at__lt=until, ended_at__gt=since), change


def affected_checks(fleet: Fleet, span: Span) -> QuerySet[CheckedDecision]:
    earliest = span[0] - CYCLES_CHECKED * timedelta(seconds=fleet.cycle_s)
    return CheckedDecision.objects.filter(
        decision__fleet=fleet, decision__begins_at__gte=earliest, decision__begins_at__lt=span[1]
    ).exclude(ended_at__lte=span[0])


def changed_span(at: datetime, before: bytes | None, after: bytes | None) -> Span | None:
    """Returns the span from the first to the last second in which two versions of an hour differ."""
    if before == after:
        return None
    old, new = (Seconds.unpack(each) if each else Seconds() for each in (before, after))
    if not len(seconds := np.flatnonzero(old.differences(new))):
        return None
    return at + timedelta(seconds=int(seconds[0])), at + timedelta(seconds=int(seconds[-1]) + 1)


def merge_spans(spans: Iterable[Span | None]) -> list[Span]:
    found: list[Span] = []
    for since, until in sorted(filter(None, spans)):
        found.append((found.pop()[0] if found and found[-1][1] == since else since, until))
    return found
