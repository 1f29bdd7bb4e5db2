"""Rolls up the requests that the routers refused before they knew which fleet each was for."""

from datetime import datetime
from functools import reduce

from fleetops.fleets.metrics import key_usage, rollups
from fleetops.fleets.metrics.key_usage import OTHER_KEYS, UsageByKey
from fleetops.fleets.metrics.rollups import ALL_TIME, SAMPLES, STEPS_S
from fleetops.fleets.models import DAY_S, UnroutedRollup
from serving.router.metrics.meter import NO_KEY, KeyUsage

# Rows of this step take the place of samples, which only fleets have.
FINEST_STEP_S = 1


def add(at: datetime, more: UsageByKey) -> None:
    """Adds usage to every rollup. Call it in the transaction that stores the same readings' samples."""
    second = int(at.timestamp())
    key_usage.add_to_rollup(None, FINEST_STEP_S, second, more)
    key_usage.roll_up([((None, second), more)], STEPS_S)
    # Not by key, or this row would grow for ever.
    total = key_usage.pack({NO_KEY: reduce(KeyUsage.add, more.values(), all_time())})
    UnroutedRollup.objects.update_or_create(step_s=ALL_TIME, start=0, defaults={"by_key": total})


def between(since: float, until: float) -> UsageByKey:
    totals: UsageByKey = {}
    for step_s, begin, end in rollups.cover(since, until, DAY_S):
        for *_, packed in key_usage.read(None, _stored_step(step_s), begin, end):
            key_usage.add_usage(totals, key_usage.unpack(packed))
    return totals


def all_time() -> KeyUsage:
    row = UnroutedRollup.objects.filter(step_s=ALL_TIME).first()
    return key_usage.unpack(row.by_key, only=())[OTHER_KEYS] if row else KeyUsage()


def expire(step_s: int, before: float) -> None:
    UnroutedRollup.objects.filter(step_s=_stored_step(step_s), start__lt=before - step_s).delete()


def _stored_step(step_s: int) -> int:
    return FINEST_STEP_S if step_s == SAMPLES else step_s
