"""The routers' counts, stored every few seconds, and summed over a recent window."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypeVar

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from redis import Redis

from fleetops.access.keys import note_use
from fleetops.fleets.metrics import arrivals, unrouted
from fleetops.fleets.metrics.rollups import Uses, absorb_uses, hear_late, roll_up
from fleetops.fleets.models import Fleet, ReadingOffset, Replica, Sample
from serving.router.metrics import outbox
from serving.router.metrics.meter import (
    NO_REPLICA,
    KeyUsage,
    MeterReading,
    RequestCounts,
    Sums,
    percentile_ms,
)

logger = logging.getLogger(__name__)

SAMPLE_S = 5
LONGEST_SAMPLE = timedelta(seconds=2 * SAMPLE_S)

Span = tuple[datetime, datetime]
Counted = TypeVar("Counted", bound=Sums)


@dataclass(frozen=True)
class RecentSummary:
    """A figure is None where nothing was measured, which is not zero."""

    window_s: int
    requests: int | None
    utilization: float | None
    queue_p50_ms: int | None
    queue_p99_ms: int | None
    first_token_p99_ms: int | None
    latency_p99_ms: int | None
    errors: dict[str, int]
    prompt_tokens: int | None
    completion_tokens: int | None


def take_samples(redis: Redis) -> None:
    """Readings leave Redis only after the commit. If this is cut short, the next call finds them again."""
    waiting = outbox.waiting(redis)
    with transaction.atomic():
        now = timezone.now()
        readings, offsets = _skip_the_stored(list(_decoded(waiting)), now)
        # Requests still end after their fleet is removed.
        named = {fleet_id for reading in readings for fleet_id in reading.fleets}
        for fleet in Fleet.objects.filter(removed_at=None).metered() | Fleet.objects.filter(id__in=named):
            _store_samples(fleet, readings, now)
            arrivals.store(fleet, readings)
        _store_unrouted(readings, now)
        note_use({key_id for reading in readings for key_id in reading.keys_used})
        roll_up()
    outbox.acknowledge(redis, waiting, offsets)


def summarize(fleet: Fleet, window: timedelta) -> RecentSummary:
    samples = fleet.samples.filter(ended_at__gt=timezone.now() - window, heard=True)
    rows = list(samples.values(*RequestCounts.__struct_fields__))
    total = RequestCounts()
    for row in rows:
        total.absorb(RequestCounts(**row))
    return RecentSummary(
        window_s=int(window.total_seconds()),
        requests=total.total if rows else None,
        # A draining replica's work is busy time with no ready time to match.
        utilization=min(1, total.busy_slot_s / total.ready_slot_s) if total.ready_slot_s else None,
        queue_p50_ms=percentile_ms(total.queue_times, 50),
        queue_p99_ms=percentile_ms(total.queue_times, 99),
        first_token_p99_ms=percentile_ms(total.first_tokens, 99),
        latency_p99_ms=percentile_ms(total.latencies, 99),
        errors=total.errors,
        prompt_tokens=total.prompt_tokens if rows else None,
        completion_tokens=total.completion_tokens if rows else None,
    )


def _decoded(waiting: Sequence[str]) -> Iterator[MeterReading]:
    for each in waiting:
        try:
            yield msgspec.json.decode(each, type=MeterReading)
        except ValueError as fault:
            # Left in Redis, it would hold up every later sample.
            logger.error("Dropped a router's reading that cannot be decoded: %s", fault)


def _skip_the_stored(
    readings: Sequence[MeterReading], now: datetime
) -> tuple[list[MeterReading], dict[str, int]]:
    """Returns the readings that are new, and the number of each router's last, which it saves."""
    known = ReadingOffset.objects.filter(router_id__in={each.router_id for each in readings})
    offsets, new = dict(known.select_for_update().values_list("router_id", "number")), []
    for each in readings:
        if each.number > offsets.get(each.router_id, 0):
            offsets[each.router_id] = each.number
            new.append(each)
    ReadingOffset.objects.bulk_create(
        [ReadingOffset(router_id, number, now) for router_id, number in offsets.items()],
        update_conflicts=True,
        unique_fields=["router_id"],
        update_fields=["number", "stored_at"],
    )
    return new, offsets


def _store_unrouted(readings: Sequence[MeterReading], now: datetime) -> None:
    by_time = defaultdict[datetime, Uses](dict)
    for reading in readings:
        if reading.unrouted:
            at = datetime.fromtimestamp(reading.until // SAMPLE_S * SAMPLE_S, UTC)
            absorb_uses(by_time[min(at, now)], reading.unrouted)
    for at, uses in by_time.items():
        unrouted.add(at, uses)


def _spans(last: datetime, now: datetime, readings: Sequence[MeterReading]) -> dict[Span, list[MeterReading]]:
    """The time since the last sample, with its readings. Those that have waited go back to their own time."""
    is_timely = now - last <= LONGEST_SAMPLE
    spans: dict[Span, list[MeterReading]] = {(min(last, now) if is_timely else now, now): []}
    for reading in readings:
        at = min(now, datetime.fromtimestamp(reading.until, UTC))
        if is_timely and at > last - LONGEST_SAMPLE:
            spans[min(last, now), now].append(reading)
            continue
        began = datetime.fromtimestamp(at.timestamp() // SAMPLE_S * SAMPLE_S, UTC)
        span = (max(began, last) if at > last else began, min(now, began + timedelta(seconds=SAMPLE_S)))
        spans.setdefault(span, []).append(reading)
    return spans


def _store_samples(fleet: Fleet, readings: Sequence[MeterReading], now: datetime) -> None:
    # Any later one is from before the clock was stepped back.
    earlier = fleet.samples.filter(ended_at__lte=now).order_by("ended_at")
    last = earlier.values_list("ended_at", flat=True).last() or min(fleet.created_at, now)
    spans = _spans(
        last,
        now,
        [each for each in readings if each.until > fleet.created_at.timestamp() or fleet.id in each.fleets],
    )
    replicas = list(fleet.replicas.exclude(Q(stopped_at__lt=min(spans)[0]) | Q(ready_at=None)))
    made = []
    for (began, ended), own in sorted(spans.items()):
        nearby = fleet.samples.filter(ended_at__gt=began, ended_at__lt=ended + LONGEST_SAMPLE)
        # Time that another sample has is not counted twice.
        is_taken = began < last and (overlapping := nearby.filter(started_at__lt=ended)).exists()
        if is_taken:
            hear_late(overlapping)
        made.append(_sample(fleet, ended if is_taken else began, ended, own, replicas))
    Sample.objects.bulk_create(made)


def _sample(
    fleet: Fleet,
    began: datetime,
    ended: datetime,
    readings: Sequence[MeterReading],
    replicas: Sequence[Replica],
) -> Sample:
    tallies, uses = defaultdict[str, RequestCounts](RequestCounts), defaultdict[str, KeyUsage](KeyUsage)
    unplaced, ready_replica_s = 0, 0.0
    for counted in filter(None, (reading.fleets.get(fleet.id) for reading in readings)):
        unplaced += sum(counted.arrivals.values()) - counted.placed
        for replica_id, tally in counted.replicas.items():
            tallies[replica_id].absorb(tally)
        for key_id, use in counted.keys.items():
            uses[key_id].absorb(use)
    for replica in replicas:
        assert replica.ready_at
        spell_s = (min(replica.left_at or ended, ended) - max(replica.ready_at, began)).total_seconds()
        if spell_s > 0:
            tallies[replica.id].ready_slot_s = replica.slots * spell_s
            ready_replica_s += spell_s
    total = RequestCounts()
    for tally in tallies.values():
        total.absorb(_rounded(tally))
    tallies.pop(NO_REPLICA, None)
    return Sample(
        fleet=fleet,
        started_at=began,
        ended_at=ended,
        heard=bool(readings),
        unplaced=unplaced,
        ready_replica_s=ready_replica_s,
        by_replica=msgspec.to_builtins(dict(tallies)),
        by_key=msgspec.to_builtins({key_id: _rounded(use) for key_id, use in uses.items()}),
        **msgspec.structs.asdict(total),
    )


def _rounded(sums: Counted) -> Counted:
    for name, value in msgspec.structs.asdict(sums).items():
        if isinstance(value, float):
            setattr(sums, name, round(value, 4))
    return sums
