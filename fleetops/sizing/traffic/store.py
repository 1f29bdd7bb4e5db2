"""The traffic of a fleet that was imported or polled. What is stored later replaces what was there."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta

import numpy as np
from django.db.models import QuerySet
from numpy.typing import NDArray

from fleetops.fleets.models import Fleet, Traffic
from fleetops.sizing.models import Import, RevisionReason
from fleetops.sizing.traffic import changes, layers
from fleetops.sizing.traffic.changes import Span, TrafficEdit
from fleetops.sizing.traffic.hours import (
    COUNTS,
    DECIMALS,
    HOUR,
    HOUR_S,
    HourSeries,
    Seconds,
    gauge_mean,
    split_into_hours,
)
from fleetops.sizing.traffic.trace import Floats, Gauge, Requests, Trace

# How much finer than its source a step may be made, so that no step is half a gap.
MAX_SPLIT = 4
# What `previewing` has put in place of the stored hours.
_previewed: ContextVar[TrafficEdit | None] = ContextVar("previewed", default=None)


@dataclass(frozen=True)
class StoreResult:
    # By series, "counts" or a Gauge: the seconds that the trace knows, and those that were known before.
    known_s: dict[str, int]
    replaced_s: dict[str, int]
    replaced_requests: float
    edit: TrafficEdit

    @property
    def changed(self) -> bool:
        return bool(self.edit.hours)


@dataclass(frozen=True)
class _MergedHour:
    before: bytes | None
    after: bytes
    changed: Span | None
    replaced_s: dict[str, int]
    replaced_requests: float


def store(fleet: Fleet, trace: Trace, register: Callable[[], Import] | None = None) -> StoreResult:
    """For an import, `register` makes its row in the same transaction, unless nothing is new."""
    known_s, fresh = _packed_hours_of(trace)
    merged = _merged_with_stored(fleet, fresh, {})
    with changes.locked(fleet):
        # The work was done without the lock, and is done again only where another writer came between.
        merged = _merged_with_stored(fleet, fresh, merged)
        stored = _result_of(known_s, merged)
        if register is None:
            layers.add_polled(fleet, fresh)
        elif stored.changed:
            layers.add_imported(register(), fresh, {at: each.before for at, each in merged.items()})
        changes.apply(fleet, stored.edit, RevisionReason.IMPORT if register else RevisionReason.POLL)
    return stored


def preview(fleet: Fleet, trace: Trace) -> StoreResult:
    """What `store` would do."""
    known_s, fresh = _packed_hours_of(trace)
    return _result_of(known_s, _merged_with_stored(fleet, fresh, {}))


@contextmanager
def previewing(edit: TrafficEdit) -> Iterator[None]:
    """Within it, this module reads as if the edit were made. A transaction would hold up every writer."""
    token = _previewed.set(edit)
    try:
        yield
    finally:
        _previewed.reset(token)


def load(fleet: Fleet, since: datetime, until: datetime) -> Trace:
    """In the source's coarsest steps if they divide the time, and otherwise the next finer that do."""
    first, span_s = math.floor(since.timestamp()), max(0, math.ceil((until - since).total_seconds()))
    found = _packed_in(fleet.traffic.imported(since, until)) | _previewed_between(since, until)
    hours = {round(at.timestamp()) - first: packed for at, packed in sorted(found.items()) if packed}
    step_s = _step_for(hours, span_s)
    # By series and step: the sum, and the seconds known; then both again, weighted by the requests.
    sums: defaultdict[str, Floats] = defaultdict(lambda: np.zeros((4, span_s // step_s)))
    samples = []
    for places, series, sample in _unpacked(hours, span_s):
        samples.append(sample)
        steps = places // step_s
        firsts = np.flatnonzero(np.diff(steps, prepend=-1))
        requests = np.nan_to_num(series[COUNTS].values) if COUNTS in series else 0
        for name, each in series.items():
            values, known = np.nan_to_num(each.values), ~np.isnan(each.values)
            terms = np.array([values, known, values * requests, known * requests])
            sums[name][:, steps[firsts]] += np.add.reduceat(terms, firsts, axis=1)
    totals, known_s = sums[COUNTS][:2]
    # A step that is half known or more goes on at the rate that is known, and any other is a gap.
    enough = known_s >= max(1, min(step_s / 2, known_s.max(initial=0)))
    return Trace(
        start=since.timestamp(),
        step_s=step_s,
        counts=(totals * step_s / np.where(enough, known_s, np.nan)).round(DECIMALS),
        requests=Requests(*np.hstack(samples)) if samples else Requests.none(),
        gauges={gauge: gauge_mean(gauge, sums.pop(gauge)) for gauge in Gauge if gauge in sums},
    )


def extent(fleet: Fleet) -> tuple[datetime, datetime] | None:
    """When the first second with known counts begins, and when the last one ends."""
    first, last = _outermost_counts(fleet, latest=False), _outermost_counts(fleet, latest=True)
    return (first[0], last[1]) if first and last else None


def hours_between(fleet: Fleet, since: datetime, until: datetime) -> list[datetime]:
    """The start of each hour of which anything is stored."""
    starts = dict.fromkeys(fleet.traffic.imported(since, until).values_list("started_at", flat=True), True)
    return sorted(at for at, there in (starts | _previewed_between(since, until)).items() if there)


def _outermost_counts(fleet: Fleet, *, latest: bool) -> tuple[datetime, datetime] | None:
    edited = edit.hours if (edit := _previewed.get()) else {}
    rows = fleet.traffic.imported().values_list("started_at", "packed")
    rows = rows.reverse() if latest else rows
    unedited = ((at, bytes(packed)) for at, packed in rows.iterator(chunk_size=4) if at not in edited)
    for at, packed in heapq.merge(unedited, sorted(edited.items(), reverse=latest), reverse=latest):
        if packed and (counts := Seconds.unpack(packed).series.get(COUNTS)):
            first, last = np.flatnonzero(counts.known)[[0, -1]].tolist()
            return at + timedelta(seconds=first), at + timedelta(seconds=last + 1)
    return None


def _previewed_between(since: datetime, until: datetime) -> dict[datetime, bytes | None]:
    edited = edit.hours if (edit := _previewed.get()) else {}
    return {at: packed for at, packed in edited.items() if since - HOUR < at < until}


def _packed_in(rows: QuerySet[Traffic]) -> dict[datetime, bytes]:
    return {at: bytes(packed) for at, packed in rows.values_list("started_at", "packed")}


def _packed_hours_of(trace: Trace) -> tuple[dict[str, int], dict[datetime, bytes]]:
    known_s, packed = Counter[str](), dict[datetime, bytes]()
    for hour, seconds in split_into_hours(trace):
        known_s.update({name: int(each.known.sum()) for name, each in seconds.series.items()})
        packed[datetime.fromtimestamp(hour, UTC)] = seconds.pack()
    return dict(known_s), packed


def _merged_with_stored(
    fleet: Fleet, fresh: dict[datetime, bytes], earlier: dict[datetime, _MergedHour]
) -> dict[datetime, _MergedHour]:
    found = _packed_in(fleet.traffic.imported(min(fresh), max(fresh) + HOUR)) if fresh else {}
    valid = {at: each for at, each in earlier.items() if each.before == found.get(at)}
    return {at: valid.get(at) or _merge(at, found.get(at), packed) for at, packed in fresh.items()}


def _merge(at: datetime, before: bytes | None, fresh: bytes) -> _MergedHour:
    if before is None:
        return _MergedHour(None, fresh, changes.changed_span(at, None, fresh), {}, 0)
    seconds, new = Seconds.unpack(before), Seconds.unpack(fresh)
    below, above = seconds.series.get(COUNTS), new.series.get(COUNTS)
    requests = float(np.nansum(below.values[above.known])) if below and above else 0
    replaced_s, after = seconds.overlay(new), seconds.pack()
    return _MergedHour(before, after, changes.changed_span(at, before, after), replaced_s, requests)


def _result_of(known_s: dict[str, int], merged: dict[datetime, _MergedHour]) -> StoreResult:
    replaced_s = sum((Counter(each.replaced_s) for each in merged.values()), Counter[str]())
    edit = TrafficEdit(
        {at: each.after for at, each in merged.items() if each.changed},
        changes.merge_spans(each.changed for each in merged.values()),
    )
    return StoreResult(
        known_s, dict(replaced_s), sum(each.replaced_requests for each in merged.values()), edit
    )


def _unpacked(
    hours: dict[int, bytes], span_s: int
) -> Iterator[tuple[NDArray[np.intp], dict[str, HourSeries], Floats]]:
    """An hour at a time, since months of seconds take gigabytes: its seconds, its series, and its sample."""
    for offset, packed in hours.items():
        seconds, within = Seconds.unpack(packed), slice(max(0, -offset), min(HOUR_S, span_s - offset))
        series = {
            name: HourSeries(each.values[within], each.steps_s[within])
            for name, each in seconds.series.items()
            if each.steps_s[within].any()
        }
        sample = np.array([seconds.column(each.name) for each in fields(Requests)])
        sample[0] += offset
        yield offset + np.arange(HOUR_S)[within], series, sample[:, (sample[0] >= 0) & (sample[0] < span_s)]


def _step_for(hours: dict[int, bytes], span_s: int) -> int:
    coarsest, edges_of_gaps = Counter[str](), set[int]()
    for places, series, _ in _unpacked(hours, span_s):
        coarsest |= Counter({name: int(each.steps_s.max()) for name, each in series.items()})
        if counts := series.get(COUNTS):
            edges = np.flatnonzero(np.diff(counts.known, prepend=False, append=False))
            # Where one hour's counts run on into the next's, the two edges cancel.
            edges_of_gaps ^= set((places[0] + edges).tolist())
    coarsest_s = coarsest[COUNTS] or min(coarsest.values(), default=HOUR_S)
    step_s = next(each for each in range(coarsest_s, 0, -1) if span_s % each == 0)
    aligned_s = math.gcd(step_s, *edges_of_gaps)
    return aligned_s if aligned_s * MAX_SPLIT >= step_s else step_s
