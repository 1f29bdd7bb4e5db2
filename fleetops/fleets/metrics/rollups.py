"""Samples summed over minutes, hours and days. Histograms are merged, so percentiles stay right."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, cast

import msgspec
from django.db import transaction
from django.db.models import QuerySet

from fleetops.fleets.models import Ejection, ReplicaEvent, Rollup, Sample, Scaling
from serving.policy.scaling import BUDGET
from serving.router.metrics.meter import KeyUsage, RequestCounts

STEPS_S = (60, 600, 3600, 86400)
# As a step: the samples themselves, when reading; the one row that holds all time, when stored.
SAMPLES = ALL_TIME = 0
# Of a backlog, so that the control loop is not kept waiting.
ROLLED_AT_ONCE = 2000


class Slice(RequestCounts):
    """Some time of one fleet."""

    sampled_s: float = 0
    # The part in which a router was counting, and the ready slot-seconds of that part.
    heard_s: float = 0
    heard_slot_s: float = 0
    # The part in which more requests were late than the target allows.
    behind_s: float = 0
    unplaced: int = 0
    ready_replica_s: float = 0
    scalings: int = 0
    ejections: int = 0
    # By ReplicaEvent.Kind.
    replica_events: dict[str, int] = {}
    # Faults by replica. Only minutes have them.
    blamed: dict[str, int] = {}

    @property
    def counted_s(self) -> float:
        """What its counts are a rate over."""
        return self.heard_s or self.sampled_s

    @property
    def is_gap(self) -> bool:
        return not (self.heard_s or self.queue_times or self.errors)


Uses = dict[str, KeyUsage]
Place = tuple[str, int, int]
Addition = tuple[str, datetime, Slice, Uses]
SAMPLE_COLUMNS = (
    "fleet_id",
    "started_at",
    "ended_at",
    "heard",
    "unplaced",
    "ready_replica_s",
    *RequestCounts.__struct_fields__,
)

_encode = msgspec.msgpack.encode
_decode_slice, _decode_uses = msgspec.msgpack.Decoder(Slice).decode, msgspec.msgpack.Decoder(Uses).decode


@transaction.atomic
def roll_up() -> None:
    """Adds each new sample, scaling, ejection and replica's event to its rollups, once."""
    additions: list[Addition] = []
    for row in _take(Sample.objects.all(), *SAMPLE_COLUMNS, "by_key", "by_replica"):
        by_key, by_replica = msgspec.convert(row.pop("by_key"), Uses), row.pop("by_replica")
        fleet_id, ended_at, sampled = _slice_of(row)
        sampled.blamed = {name: each["faults"] for name, each in by_replica.items() if "faults" in each}
        additions.append((fleet_id, ended_at, sampled, by_key))
    for events, one in (
        (Scaling.objects.all(), Slice(scalings=1)),
        (Ejection.objects.all(), Slice(ejections=1)),
    ):
        additions += [(row["fleet_id"], row["at"], one, {}) for row in _take(events, "fleet_id", "at")]
    for row in _take(ReplicaEvent.objects.all(), "fleet_id", "at", "kind"):
        additions.append((row["fleet_id"], row["at"], Slice(replica_events={row["kind"]: 1}), {}))
    _add(additions)


def hear_late(samples: QuerySet[Sample]) -> None:
    """They were taken for silence, but a router was counting, and could not say so then."""
    unheard = samples.filter(heard=False)
    rows = unheard.filter(rolled_up=True).values_list("fleet", "started_at", "ended_at", "ready_slot_s")
    _add(
        (fleet_id, ended, Slice(heard_s=(ended - began).total_seconds(), heard_slot_s=slot_s), {})
        for fleet_id, began, ended, slot_s in rows
    )
    unheard.update(heard=True)


def slices(
    fleet_ids: Collection[str], since: float, until: float, coarsest_s: float
) -> Iterator[tuple[str, float, Slice]]:
    """Each with its fleet and its time. Finer ones fill in where the coarsest would reach past either end."""
    for step_s, begin, end in cover(since, until, coarsest_s):
        if step_s == SAMPLES:
            for row in samples_in(fleet_ids, begin, end).values(*SAMPLE_COLUMNS):
                fleet_id, ended_at, sampled = _slice_of(cast(dict[str, Any], row))
                yield fleet_id, ended_at.timestamp(), sampled
        else:
            for fleet_id, start, packed in _rollups_in(fleet_ids, step_s, begin, end).values_list(
                "fleet", "start", "total"
            ):
                yield fleet_id, start, _decode_slice(packed)


def timeline(fleet_id: str, edges: Sequence[float], coarsest_s: float) -> list[Slice]:
    """One between each two edges."""
    totals = [Slice() for _ in edges[1:]]
    for _, at, each in slices([fleet_id], edges[0], edges[-1], coarsest_s):
        totals[place_among(edges, at)].absorb(each)
    return totals


def uses(
    fleet_ids: Collection[str], since: float, until: float, coarsest_s: float
) -> Iterator[tuple[str, float, Uses]]:
    for step_s, begin, end in cover(since, until, coarsest_s):
        if step_s == SAMPLES:
            for fleet_id, at, by_key in samples_in(fleet_ids, begin, end).values_list(
                "fleet", "ended_at", "by_key"
            ):
                yield fleet_id, at.timestamp(), msgspec.convert(by_key, Uses)
        else:
            for fleet_id, start, packed in _rollups_in(fleet_ids, step_s, begin, end).values_list(
                "fleet", "start", "by_key"
            ):
                yield fleet_id, start, _decode_uses(packed)


def all_time(fleet_ids: Collection[str]) -> defaultdict[str, Slice]:
    rows = _rollups_in(fleet_ids, ALL_TIME, 0, 1).values_list("fleet", "total")
    return defaultdict(Slice, {fleet_id: _decode_slice(packed) for fleet_id, packed in rows})


def absorb_uses(totals: Uses, more: Uses) -> None:
    for key_id, use in more.items():
        (totals.get(key_id) or totals.setdefault(key_id, KeyUsage())).absorb(use)


def place_among(edges: Sequence[float], at: float) -> int:
    return bisect_right(edges, at, 1, len(edges) - 1) - 1


def samples_in(fleet_ids: Collection[str], since: float, until: float) -> QuerySet[Sample]:
    begin, end = datetime.fromtimestamp(since, UTC), datetime.fromtimestamp(until, UTC)
    return Sample.objects.filter(fleet__in=fleet_ids, ended_at__gte=begin, ended_at__lt=end)


def _rollups_in(fleet_ids: Collection[str], step_s: int, since: float, until: float) -> QuerySet[Rollup]:
    return Rollup.objects.filter(fleet__in=fleet_ids, step_s=step_s, start__gte=since, start__lt=until)


def cover(since: float, until: float, coarsest_s: float) -> list[tuple[int, float, float]]:
    """The coarsest steps that fill a time exactly, each with where it begins and ends."""
    if since >= until:
        return []
    if not (step_s := max((each for each in STEPS_S if each <= coarsest_s), default=SAMPLES)):
        return [(SAMPLES, since, until)]
    first, last = math.ceil(since / step_s) * step_s, math.floor(until / step_s) * step_s
    if first >= last:
        return cover(since, until, step_s - 1)
    return [*cover(since, first, step_s - 1), (step_s, first, last), *cover(last, until, step_s - 1)]


def _slice_of(row: dict[str, Any]) -> tuple[str, datetime, Slice]:
    fleet_id, began, ended, heard = (row.pop(name) for name in SAMPLE_COLUMNS[:4])
    sampled = Slice(**row, sampled_s=(ended - began).total_seconds())
    if heard:
        sampled.heard_s, sampled.heard_slot_s = sampled.sampled_s, sampled.ready_slot_s
        sampled.behind_s = sampled.sampled_s * (sampled.late > BUDGET * sampled.requests)
    return fleet_id, ended, sampled


def _take(table: QuerySet[Any], *columns: str) -> list[dict[str, Any]]:
    new = table.filter(rolled_up=False).order_by("id").select_for_update()
    rows = list(new.values("id", *columns)[:ROLLED_AT_ONCE])
    table.filter(id__in=[row.pop("id") for row in rows]).update(rolled_up=True)
    return rows


def _add(additions: Iterable[Addition]) -> None:
    totals, uses = defaultdict[Place, Slice](Slice), defaultdict[Place, Uses](dict)
    for fleet_id, at, more, by_key in additions:
        totals[fleet_id, ALL_TIME, 0].absorb(more)
        for step_s in STEPS_S:
            totals[place := (fleet_id, step_s, int(at.timestamp()) // step_s * step_s)].absorb(more)
            absorb_uses(uses[place], by_key)
    fleet_ids, rows = {place[0] for place in totals}, []
    for step_s in (ALL_TIME, *STEPS_S) if totals else ():
        starts = {start for _, step, start in totals if step == step_s}
        for row in Rollup.objects.filter(fleet__in=fleet_ids, step_s=step_s, start__in=starts):
            if (place := (row.fleet_id, step_s, row.start)) in totals:
                totals[place].absorb(_decode_slice(row.total))
                absorb_uses(uses[place], _decode_uses(row.by_key))
    for (fleet_id, step_s, start), total in totals.items():
        if step_s != STEPS_S[0]:
            total.blamed = {}
        packed = {"total": _encode(total), "by_key": _encode(uses[fleet_id, step_s, start])}
        rows.append(Rollup(fleet_id=fleet_id, step_s=step_s, start=start, **packed))
    Rollup.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["fleet", "step_s", "start"],
        update_fields=["total", "by_key"],
    )
