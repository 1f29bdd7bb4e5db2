"""The routers' counts, stored every few seconds, and summed over a recent window."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import msgspec
from django.db import transaction
from django.db.models import Q
from django.utils import timezone
from redis import Redis

from fleetops.fleets import traffic
from fleetops.fleets.models import Fleet, Sample
from serving.router.meter import NO_REPLICA, Reading, Tally, percentile_ms, take_readings

KEPT_FOR = timedelta(days=35)
CYCLES_KEPT = 35
# After a longer silence it is not known when the work happened, or how much of it Redis lost.
LONGEST_SAMPLE = timedelta(minutes=1)


@dataclass(frozen=True)
class Summary:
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

    @property
    def utilization_percent(self) -> float | None:
        return None if self.utilization is None else self.utilization * 100


def take_samples(redis: Redis) -> None:
    # The lock comes first, so that a database that is away costs no reading.
    with transaction.atomic():
        fleets, now = list(Fleet.objects.filter(observed=False)), timezone.now()
        readings = take_readings(redis)
        for fleet in fleets:
            if fleet.removed_at is None:
                _store_sample(fleet, readings, now)
                traffic.store(fleet, readings)
            _expire(fleet, now)


def summarize(fleet: Fleet, window: timedelta) -> Summary:
    rows = list(fleet.samples.filter(ended_at__gt=timezone.now() - window).values(*Tally.__struct_fields__))
    total = Tally()
    for row in rows:
        total.absorb(Tally(**row))
    return Summary(
        window_s=int(window.total_seconds()),
        requests=sum(total.queue_times.values()) + total.refused if rows else None,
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


def _store_sample(fleet: Fleet, readings: Sequence[Reading], now: datetime) -> None:
    last = fleet.samples.order_by("ended_at").values_list("ended_at", flat=True).last()
    started_at = last or fleet.created_at
    if now - started_at > LONGEST_SAMPLE:
        started_at, readings = now, []
    tallies: defaultdict[str, Tally] = defaultdict(Tally)
    for reading in readings:
        if fleet.id in reading.fleets and reading.until > (now - LONGEST_SAMPLE).timestamp():
            for replica_id, tally in reading.fleets[fleet.id].replicas.items():
                tallies[replica_id].absorb(tally)
    for replica in fleet.replicas.exclude(Q(left_at__lt=started_at) | Q(ready_at=None)):
        assert replica.ready_at
        spell = min(replica.left_at or now, now) - max(replica.ready_at, started_at)
        tallies[replica.id].ready_slot_s = replica.slots * max(0, spell.total_seconds())
    total = Tally()
    for tally in tallies.values():
        tally.busy_slot_s, tally.ready_slot_s = round(tally.busy_slot_s, 4), round(tally.ready_slot_s, 4)
        tally.queue_s, tally.latency_s = round(tally.queue_s, 4), round(tally.latency_s, 4)
        total.absorb(tally)
    tallies.pop(NO_REPLICA, None)
    Sample.objects.create(
        fleet=fleet,
        started_at=started_at,
        ended_at=now,
        by_replica=msgspec.to_builtins(dict(tallies)),
        **msgspec.structs.asdict(total),
    )


def _expire(fleet: Fleet, now: datetime) -> None:
    cycles = CYCLES_KEPT * timedelta(seconds=fleet.cycle_s)
    # A short cycle, or a slip in setting it, deletes nothing early.
    expired = now - max(KEPT_FOR, cycles)
    fleet.samples.filter(ended_at__lt=expired).delete()
    fleet.traffic.filter(started_at__lt=expired - timedelta(seconds=traffic.BLOCK_S)).delete()
    fleet.ejections.filter(at__lt=expired).delete()
    if latest := fleet.scalings.order_by("id").last():
        fleet.scalings.filter(at__lt=expired, id__lt=latest.id).delete()
    fleet.replicas.filter(stopped_at__lt=expired, cold_start_s=None).delete()
