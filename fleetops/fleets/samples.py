"""The routers' counts, stored every few seconds, and summed over a recent window."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.utils import timezone
from redis import Redis

from fleetops.fleets.models import Fleet, Sample
from serving.router.meter import Reading, percentile_ms, take_reading

KEPT_FOR = timedelta(days=35)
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

    @property
    def utilization_percent(self) -> float | None:
        return None if self.utilization is None else self.utilization * 100


def take_samples(redis: Redis) -> None:
    for fleet in Fleet.objects.live():
        now = timezone.now()
        reading = take_reading(redis, fleet.id)
        last = fleet.samples.order_by("ended_at").last()
        started_at = last.ended_at if last else fleet.created_at
        if now - started_at > LONGEST_SAMPLE:
            started_at, reading = now, Reading(busy_slot_s=0, queue_times={})
        fleet.samples.create(
            started_at=started_at,
            ended_at=now,
            busy_slot_s=reading.busy_slot_s,
            ready_slot_s=_ready_slot_s(fleet, started_at, now),
            queue_times=reading.queue_times,
        )
    for fleet in Fleet.objects.all():
        expired = timezone.now() - KEPT_FOR
        fleet.samples.filter(ended_at__lt=expired).delete()
        fleet.replicas.filter(stopped_at__lt=expired, cold_start_s=None).delete()


def summarize(fleet: Fleet, window: timedelta) -> Summary:
    samples: list[Sample] = list(fleet.samples.filter(ended_at__gt=timezone.now() - window))
    queue_times: Counter[str] = sum((Counter(sample.queue_times) for sample in samples), Counter())
    ready_slot_s = sum(sample.ready_slot_s for sample in samples)
    busy_slot_s = sum(sample.busy_slot_s for sample in samples)
    return Summary(
        window_s=int(window.total_seconds()),
        requests=queue_times.total() if samples else None,
        # A draining replica's work is busy time with no ready time to match.
        utilization=min(1, busy_slot_s / ready_slot_s) if ready_slot_s else None,
        queue_p50_ms=percentile_ms(queue_times, 50),
        queue_p99_ms=percentile_ms(queue_times, 99),
    )


def _ready_slot_s(fleet: Fleet, start: datetime, end: datetime) -> float:
    spells = fleet.replicas.exclude(left_at__lt=start).values_list("slots", "ready_at", "left_at")
    return sum(
        slots * max(0, (min(left_at or end, end) - max(ready_at, start)).total_seconds())
        for slots, ready_at, left_at in spells
        if ready_at
    )
