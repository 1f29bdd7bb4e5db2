"""Rolls up the requests that the routers refused before they knew which fleet each was for."""

from datetime import datetime

import msgspec

from fleetops.fleets.metrics import rollups
from fleetops.fleets.metrics.rollups import ALL_TIME, SAMPLES, STEPS_S, UsageByKey, decode_usage
from fleetops.fleets.models import DAY_S, UnroutedRollup

# Rows of this step take the place of samples, which only fleets have.
FINEST_STEP_S = 1


def add(at: datetime, more: UsageByKey) -> None:
    """Adds usage to every rollup. Call it in the transaction that stores the same readings' samples."""
    second = int(at.timestamp())
    starts = {ALL_TIME: 0} | {step_s: second // step_s * step_s for step_s in (FINEST_STEP_S, *STEPS_S)}
    for step_s, start in starts.items():
        key = {"step_s": step_s, "start": start}
        row = UnroutedRollup.objects.filter(**key).first() or UnroutedRollup(**key)
        rollups.add_usage(totals := decode_usage(row.by_key) if row.by_key else {}, more)
        row.by_key = msgspec.msgpack.encode(totals)
        row.save()


def between(since: float, until: float) -> UsageByKey:
    totals: UsageByKey = {}
    for step_s, begin, end in rollups.cover(since, until, DAY_S):
        rows = UnroutedRollup.objects.filter(step_s=_stored_step(step_s), start__gte=begin, start__lt=end)
        for packed in rows.values_list("by_key", flat=True):
            rollups.add_usage(totals, decode_usage(packed))
    return totals


def all_time() -> UsageByKey:
    row = UnroutedRollup.objects.filter(step_s=ALL_TIME).first()
    return decode_usage(row.by_key) if row else {}


def expire(step_s: int, before: float) -> None:
    UnroutedRollup.objects.filter(step_s=_stored_step(step_s), start__lt=before - step_s).delete()


def _stored_step(step_s: int) -> int:
    return FINEST_STEP_S if step_s == SAMPLES else step_s
