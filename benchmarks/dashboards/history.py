"""Generates a year of a fleet's history in minutes, with the real rollups and expiry and a fake clock."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from typing import Any
from unittest import mock

import msgspec
from django.db import connection, transaction
from django.utils import timezone

from fleetops.fleets.metrics import arrivals, retention, rollups
from fleetops.fleets.metrics.key_usage import pack
from fleetops.fleets.metrics.samples import SAMPLE_S
from fleetops.fleets.models import (
    DAY_S,
    Ejection,
    Fleet,
    PendingUsage,
    Replica,
    Rollup,
    Sample,
    Scaling,
    Traffic,
)
from serving.router.metrics.meter import (
    SAMPLE_SIZE,
    FleetReading,
    KeyUsage,
    MeterReading,
    RequestCounts,
    RequestSample,
    count_time,
)

REPLICAS, KEYS, PEAK_A_SECOND = 4, 5, 20
SCALINGS_A_DAY = 24


@contextmanager
def clock_at(at: float) -> Iterator[None]:
    with mock.patch.object(timezone, "now", return_value=datetime.fromtimestamp(at, UTC)):
        yield


class HistoryGenerator:
    def __init__(self, fleet: Fleet, key_ids: list[str]) -> None:
        self._fleet, self._key_ids = fleet, key_ids
        self._now = int(fleet.created_at.timestamp())
        self._block = self._arrival_block()

    def generate_until(self, end: int) -> None:
        """To save time, samples that will have expired by `end` are as long as the finest rollup left."""
        while self._now < end:
            until = min(end, self._now + DAY_S)
            kept = [step_s for step_s, kept_s in retention.KEPT_S.items() if end - until <= kept_s + DAY_S]
            with transaction.atomic(), clock_at(until):
                self._generate_day(until, min(kept, default=3600) or SAMPLE_S)
                while Sample.objects.filter(rolled_up=False).exists():
                    rollups.roll_up()
                retention.expire()
            self._now = until

    def _generate_day(self, until: int, step_s: int) -> None:
        fleet, times = self._fleet, range(self._now, until, DAY_S // SCALINGS_A_DAY)
        Sample.objects.bulk_create(self._sample(at, step_s) for at in range(self._now, until, step_s))
        starts = range(self._now + arrivals.BLOCK_S, until + 1, arrivals.BLOCK_S)
        Traffic.objects.bulk_create(
            Traffic(fleet=fleet, started_at=_time(at - at % arrivals.BLOCK_S), packed=self._block)
            for at in starts
        )
        Scaling.objects.bulk_create(
            Scaling(
                fleet=fleet, at=_time(at), before=2, after=1, reason="Traffic fills 4 slots.", readings={}
            )
            for at in times
        )
        first, *_ = Replica.objects.bulk_create(
            Replica(fleet=fleet, state="stopped", ordered_at=_time(at), stopped_at=_time(at), cold_start_s=70)
            for at in times
        )
        Ejection.objects.create(fleet=fleet, replica=first, at=first.ordered_at, reason="It hung.")

    def _sample(self, began: int, step_s: int) -> Sample:
        rate = round(PEAK_A_SECOND * (0.6 + 0.4 * math.sin(2 * math.pi * began / DAY_S)))
        own, total = _replica_counts(rate, step_s), RequestCounts()
        for _ in range(REPLICAS):
            total.add(own)
        use = KeyUsage(
            total.admitted // KEYS, 0, total.prompt_tokens // KEYS, total.completion_tokens // KEYS, 9.5
        )
        return Sample(
            fleet=self._fleet,
            started_at=_time(began),
            ended_at=_time(began + step_s),
            ready_replica_s=REPLICAS * step_s,
            by_replica={f"{number:012x}": msgspec.to_builtins(own) for number in range(REPLICAS)},
            by_key=pack(dict.fromkeys(self._key_ids, use)),
            **msgspec.structs.asdict(total),
        )

    def _arrival_block(self) -> bytes:
        rng, start = random.Random(0), math.ceil(self._now / arrivals.BLOCK_S) * arrivals.BLOCK_S
        counted = FleetReading(
            arrivals={start + second: rng.randrange(PEAK_A_SECOND) for second in range(arrivals.BLOCK_S)},
            services=[
                RequestSample(
                    rng.random(), start, *(rng.randrange(1, most) for most in (2000, 400, 900, 9000, 8))
                )
                for _ in range(SAMPLE_SIZE)
            ],
        )
        arrivals.store(
            self._fleet, [MeterReading(start, start + arrivals.BLOCK_S - 1, {self._fleet.id: counted})]
        )
        packed = bytes(self._fleet.traffic.get().packed)
        self._fleet.traffic.all().delete()
        return packed


def copy_history(source: Fleet, target: Fleet) -> None:
    """Copies everything but the stopped replicas and their ejections."""
    for model in (Sample, Rollup, PendingUsage, Traffic, Scaling):
        own = ", ".join(f'"{each.column}"' for each in model._meta.fields if each.name not in ("id", "fleet"))
        table = model._meta.db_table
        with connection.cursor() as cursor:
            cursor.execute(
                f"INSERT INTO {table} (fleet_id, {own}) SELECT %s, {own} FROM {table} WHERE fleet_id = %s",
                [target.id, source.id],
            )


@cache
def _replica_counts(rate: int, step_s: int) -> RequestCounts:
    """More requests fill more buckets, so a day's histogram is the widest."""
    rng, requests = random.Random(rate), rate * step_s // REPLICAS
    times: dict[str, Any] = {"queue_times": {}, "first_tokens": {}, "latencies": {}}
    for _ in range(requests):
        seconds = 0.0
        for histogram, median_s, spread in zip(times.values(), (0.003, 0.2, 2), (2, 0.8, 1), strict=True):
            count_time(histogram, seconds := seconds + median_s * rng.lognormvariate(0, spread))
    tokens: dict[str, Any] = {"prompt_tokens": 500 * requests, "completion_tokens": 100 * requests}
    return RequestCounts(
        busy_slot_s=1.5 * requests, ready_slot_s=8 * step_s, admitted=requests, **tokens, **times
    )


def _time(at: int) -> datetime:
    return datetime.fromtimestamp(at, UTC)
