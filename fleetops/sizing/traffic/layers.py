"""Stores each import as its own layer, so that withdrawing it restores what it had replaced.

An hour that was only ever polled has no layers.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from fleetops.fleets.models import Fleet
from fleetops.sizing.models import Import, Layer
from fleetops.sizing.traffic import changes
from fleetops.sizing.traffic.changes import BATCH, TrafficEdit
from fleetops.sizing.traffic.hours import HOUR, HOUR_S, Seconds
from fleetops.sizing.traffic.trace import COUNTS, Floats


@dataclass(frozen=True)
class LayerRemoval:
    since: datetime
    until: datetime
    # The new content of each changed layer, by id. None deletes the layer.
    layers: dict[int, bytes | None]
    edit: TrafficEdit
    # The import's requests in the period, and the requests that it had replaced.
    removed_requests: float
    restored_requests: float


def add_imported(
    source: Import, fresh: Mapping[datetime, bytes], before: Mapping[datetime, bytes | None]
) -> None:
    fleet = source.fleet
    within = fleet.layers.filter(started_at__range=(min(fresh), max(fresh)))
    layered = set(within.values_list("started_at", flat=True))
    polled = {at: packed for at, packed in before.items() if packed and at not in layered}
    for hours, owner in ((polled, None), (fresh, source)):
        rows = [Layer(fleet=fleet, started_at=at, source=owner, packed=each) for at, each in hours.items()]
        Layer.objects.bulk_create(rows, batch_size=BATCH)


def add_polled(fleet: Fleet, fresh: Mapping[datetime, bytes]) -> None:
    within = fleet.layers.filter(started_at__range=(min(fresh), max(fresh))).order_by("id") if fresh else ()
    for at, top in {each.started_at: each for each in within if each.started_at in fresh}.items():
        if top.source_id:
            fleet.layers.create(started_at=at, packed=fresh[at])
        else:
            fleet.layers.filter(id=top.id).update(packed=_overlay([bytes(top.packed), fresh[at]]))


def clear_polled(fleet: Fleet, at: datetime, stored: bytes, fresh: bytes) -> bytes | None:
    """Removes the gauges that were polled for the time of a new poll, and returns the rest of the hour."""

    def cleared(packed: bytes) -> bytes:
        (seconds := Seconds.unpack(packed)).clear_gauges(Seconds.unpack(fresh))
        return seconds.pack()

    stack = list(fleet.layers.filter(started_at=at).order_by("id"))
    for layer in stack:
        if not layer.source_id:
            layer.packed = cleared(bytes(layer.packed))
            layer.save(update_fields=["packed"])
    return _overlay(bytes(each.packed) for each in stack) if stack else cleared(stored)


def plan_removal(source: Import, since: datetime, until: datetime) -> LayerRemoval:
    """Computes the effect of removing a period from an import, without writing anything."""
    stacks = defaultdict[datetime, list[Layer]](list)
    within = source.fleet.layers.filter(started_at__gt=since - HOUR, started_at__lt=until)
    for layer in within.order_by("id"):
        stacks[layer.started_at].append(layer)
    left, hours, spans = dict[int, bytes | None](), dict[datetime, bytes | None](), []
    removed = restored = 0.0
    for at, stack in stacks.items():
        if (target := next((each for each in stack if each.source_id == source.id), None)) is None:
            continue
        since_s, until_s = (max(0, round((each - at).total_seconds())) for each in (since, until))
        seconds = Seconds.unpack(packed := bytes(target.packed))
        seconds.erase(since_s, until_s)
        remainder = seconds.pack() if seconds.series else None
        if changes.changed_span(at, packed, remainder) is None:
            continue
        left[target.id] = remainder
        removed += float(np.nansum(_counts(packed)[since_s:until_s]))
        before = _overlay(bytes(each.packed) for each in stack)
        after = _overlay(remainder if each is target else bytes(each.packed) for each in stack)
        if span := changes.changed_span(at, before, after):
            hours[at] = after
            spans.append(span)
            counts = _counts(after)
            restored += float(np.nansum(counts[counts != _counts(before)]))
    return LayerRemoval(since, until, left, TrafficEdit(hours, changes.merge_spans(spans)), removed, restored)


def remove(removal: LayerRemoval) -> None:
    for layer_id, packed in removal.layers.items():
        if packed:
            Layer.objects.filter(id=layer_id).update(packed=packed)
        else:
            Layer.objects.filter(id=layer_id).delete()


def _overlay(layers: Iterable[bytes | None]) -> bytes | None:
    """Merges packed layers, given lowest first."""
    if len(present := [each for each in layers if each]) < 2:
        return present[0] if present else None
    seconds = Seconds.unpack(present[0])
    for layer in present[1:]:
        seconds.overlay(Seconds.unpack(layer))
    return seconds.pack()


def _counts(packed: bytes | None) -> Floats:
    counts = Seconds.unpack(packed).series.get(COUNTS) if packed else None
    return counts.values if counts else np.full(HOUR_S, np.nan)
