"""The traffic of a fleet that was imported or polled. What is stored later replaces what was there."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, fields
from datetime import UTC, datetime, timedelta

import numpy as np
from django.db import transaction
from django.db.models import QuerySet
from numpy.typing import NDArray

from fleetops.fleets.models import Fleet
from fleetops.sizing.hours import COUNTS, HOUR_S, LOT, Seconds, Series, sample_of
from fleetops.sizing.models import Hour
from fleetops.sizing.trace import Floats, Gauge, Requests, Trace

FOR_A_REQUEST = set(Gauge) - {Gauge.READY, Gauge.RUNNING, Gauge.QUEUED, Gauge.COLD_START}
# Times are rounded to this many decimals, or a tenth of a second would leave slivers in its neighbours.
DECIMALS = 6
# How much finer than its source a step may be made, so that no step is half a gap.
MOST_SPLIT = 4


@dataclass(frozen=True)
class Stored:
    # By series, "counts" or a Gauge: the seconds that the trace knows, and those that were known before.
    known_s: dict[str, int]
    replaced_s: dict[str, int]
    replaced_requests: float
    changed: bool


@dataclass(frozen=True)
class _Merged:
    before: bytes | None
    after: bytes
    replaced_s: dict[str, int]
    replaced_requests: float


def store(fleet: Fleet, trace: Trace) -> Stored:
    known_s, fresh = Counter[str](), dict[datetime, bytes]()
    for hour, seconds in _hours_of(trace):
        known_s.update({name: int(each.known.sum()) for name, each in seconds.series.items()})
        fresh[datetime.fromtimestamp(hour, UTC)] = seconds.pack()
    if not fresh:
        return Stored({}, {}, 0, changed=False)
    rows = fleet.hours.filter(started_at__range=(min(fresh), max(fresh)))
    found = _packed_in(rows)
    merged = {at: _merge(found.get(at), packed) for at, packed in fresh.items()}
    with transaction.atomic():
        Fleet.objects.select_for_update(no_key=True).get(id=fleet.id)
        # The work was done without the lock, and is done again only where another writer came between.
        found = _packed_in(rows)
        merged |= {at: _merge(found.get(at), fresh[at]) for at in fresh if found.get(at) != merged[at].before}
        changed = Hour.objects.bulk_create(
            [
                Hour(fleet=fleet, started_at=at, packed=m.after)
                for at, m in merged.items()
                if m.after != m.before
            ],
            batch_size=200,
            update_conflicts=True,
            unique_fields=["fleet", "started_at"],
            update_fields=["packed"],
        )
    replaced_s = sum((Counter(each.replaced_s) for each in merged.values()), Counter[str]())
    replaced_requests = sum(each.replaced_requests for each in merged.values())
    return Stored(dict(known_s), dict(replaced_s), replaced_requests, bool(changed))


def load(fleet: Fleet, since: datetime, until: datetime) -> Trace:
    """In the source's coarsest steps if they divide the time, and otherwise the next finer that do."""
    first, span_s = math.floor(since.timestamp()), max(0, math.ceil((until - since).total_seconds()))
    rows = fleet.hours.filter(started_at__gt=since - timedelta(seconds=HOUR_S), started_at__lt=until)
    hours = {round(at.timestamp()) - first: packed for at, packed in sorted(_packed_in(rows).items())}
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
        gauges={gauge: _mean_of(gauge, sums.pop(gauge)) for gauge in Gauge if gauge in sums},
    )


def extent(fleet: Fleet) -> tuple[datetime, datetime] | None:
    """When the first second with known counts begins, and when the last one ends."""
    first, last = _counted(fleet.hours.order_by("started_at")), _counted(fleet.hours.order_by("-started_at"))
    return (first[0], last[1]) if first and last else None


def _counted(rows: QuerySet[Hour]) -> tuple[datetime, datetime] | None:
    for row in rows.iterator(chunk_size=4):
        if counts := Seconds.unpack(bytes(row.packed)).series.get(COUNTS):
            first, last = np.flatnonzero(counts.known)[[0, -1]].tolist()
            return row.started_at + timedelta(seconds=first), row.started_at + timedelta(seconds=last + 1)
    return None


def _packed_in(rows: QuerySet[Hour]) -> dict[datetime, bytes]:
    return {at: bytes(packed) for at, packed in rows.values_list("started_at", "packed")}


def _merge(before: bytes | None, fresh: bytes) -> _Merged:
    if before is None:
        return _Merged(None, fresh, {}, 0)
    seconds, new = Seconds.unpack(before), Seconds.unpack(fresh)
    below, above = seconds.series.get(COUNTS), new.series.get(COUNTS)
    requests = float(np.nansum(below.values[above.known])) if below and above else 0
    replaced_s = seconds.overlay(new)
    return _Merged(before, seconds.pack(), replaced_s, requests)


def _unpacked(
    hours: dict[int, bytes], span_s: int
) -> Iterator[tuple[NDArray[np.intp], dict[str, Series], Floats]]:
    """An hour at a time, since months of seconds take gigabytes: its seconds, its series, and its sample."""
    for offset, packed in hours.items():
        seconds, within = Seconds.unpack(packed), slice(max(0, -offset), min(HOUR_S, span_s - offset))
        series = {
            name: Series(each.values[within], each.steps_s[within])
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
    return aligned_s if aligned_s * MOST_SPLIT >= step_s else step_s


def _hours_of(trace: Trace) -> Iterator[tuple[int, Seconds]]:
    for hour in range(int(trace.start // HOUR_S) * HOUR_S, math.ceil(trace.start + trace.span_s), HOUR_S):
        if series := _series_in(trace, hour - trace.start):
            yield hour, Seconds(series, _sample_in(trace, hour) if COUNTS in series else {})


def _series_in(trace: Trace, since_s: float) -> dict[str, Series]:
    """Cuts the hour into pieces, each within one second and one step, and sums them by second."""
    first = max(0, math.floor(since_s / trace.step_s))
    last = min(len(trace.counts), math.ceil((since_s + HOUR_S) / trace.step_s))
    named = {COUNTS: trace.counts} | {gauge.value: values for gauge, values in trace.gauges.items()}
    named = {name: values for name, values in named.items() if not np.isnan(values[first:last]).all()}
    if not named:
        return {}
    edges = (np.arange(first, last + 1) * trace.step_s - since_s).round(DECIMALS)
    cuts = np.union1d(edges, np.arange(HOUR_S + 1))
    cuts = cuts[(cuts >= max(0, edges[0])) & (cuts <= min(HOUR_S, edges[-1]))]
    lengths_s, seconds = np.diff(cuts), cuts[:-1].astype(np.intp)
    places = np.searchsorted(edges, cuts[:-1], "right") - 1
    counts = trace.counts[first + places] * lengths_s / np.diff(edges)[places]
    series = {}
    for name, values in named.items():
        pieces = values[first + places]
        known = np.bincount(seconds, ~np.isnan(pieces), HOUR_S) > 0
        if name == Gauge.COLD_START:
            # It happened once, however long its step is.
            pieces = np.where(cuts[:-1] == edges[places], pieces, np.nan)
        if name == COUNTS:
            by_second = np.where(known, np.bincount(seconds, np.nan_to_num(counts), HOUR_S), np.nan)
        else:
            by_second = _means(Gauge(name), pieces, seconds, HOUR_S, lengths_s, counts)
        if known.any():
            series[name] = Series(by_second, (known * max(1, round(trace.step_s))).astype(np.uint32))
    return series


def _sample_in(trace: Trace, hour: int) -> dict[str, Floats]:
    since_s = hour - trace.start
    within = trace.requests.pick(
        slice(*np.searchsorted(trace.requests.arrived_s, [since_s, since_s + HOUR_S]))
    )
    columns = {name: column for name, column in vars(within).items() if not np.isnan(column).all()}
    if len(columns) < 2:
        return {}
    lots = np.random.default_rng([abs(hour), len(within)]).random(len(within), np.float32).astype(float)
    # Rounded down, so that in 32 bits each stays in its second.
    arrived_s = np.floor((within.arrived_s - since_s) * 1024) / 1024
    return sample_of(columns | {"arrived_s": arrived_s, LOT: lots})


def _means(
    gauge: Gauge, values: Floats, bins: NDArray[np.intp], length: int, lengths_s: Floats, counts: Floats
) -> Floats:
    known = ~np.isnan(values)
    weights = (lengths_s[known], np.nan_to_num(counts[known]))
    terms = [term for each in weights for term in (values[known] * each, each)]
    return _mean_of(gauge, np.array([np.bincount(bins[known], each, length) for each in terms]))


def _mean_of(gauge: Gauge, sums: Floats) -> Floats:
    with np.errstate(invalid="ignore"):
        by_time, by_requests = sums[::2] / sums[1::2]
    return np.asarray(np.where(np.isnan(by_requests) | (gauge not in FOR_A_REQUEST), by_time, by_requests))
