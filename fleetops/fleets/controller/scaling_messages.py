"""Why a fleet's count changed, in words for someone who has just been woken."""

import math

from django.utils import timezone

from fleetops.fleets.models import Decision
from serving.policy.scaling import (
    IDLE_S,
    ScalingCause,
    ScalingConfig,
    ScalingMetrics,
    ScalingResult,
    spare_time_s,
)


def change(
    verdict: ScalingResult, promise: ScalingConfig, readings: ScalingMetrics, decision: Decision
) -> str:
    if verdict.cause == ScalingCause.BOUNDS:
        return _decided(decision)
    if verdict.cause == ScalingCause.WAKE:
        return "A request came while the fleet had no replica."
    if verdict.cause == ScalingCause.IDLE:
        return f"No request has come for {IDLE_S // 60} minutes, so it goes to its floor."
    said = f"{_demand(verdict, promise)}."
    if verdict.cause == ScalingCause.SPARE:
        return f"{said} For over {spare_time_s(promise):.0f} s, {verdict.count} would have been enough."
    if verdict.cause == ScalingCause.QUEUE:
        said = (
            f"The queue holds {readings.queued}, and the oldest has waited {readings.waited_s:.1f} s, "
            f"over the target of {promise.queue_target_s:g} s. {said}"
        )
    else:
        said += f" Fewer would leave too little room to keep waits under {promise.queue_target_s:g} s."
    if verdict.needed > promise.ceiling == verdict.count:
        said += f" It needs {verdict.needed}, but this is its ceiling."
    return said


def at_the_ceiling(verdict: ScalingResult, promise: ScalingConfig) -> str:
    bound = "fixed size" if promise.floor == promise.ceiling else "ceiling"
    needs = f" Its traffic needs about {verdict.needed} replicas." * (verdict.needed > promise.ceiling)
    return (
        f"The fleet is at its {bound} of {promise.ceiling}, and requests wait longer than its target of "
        f"{promise.queue_target_s:g} s.{needs} Only a decision can allow more."
    )


def _demand(verdict: ScalingResult, promise: ScalingConfig) -> str:
    slots = math.ceil(verdict.demand_slots - 0.05)
    filled = f"about {slots} slots" if slots > 1 else "a slot at most"
    return f"Traffic fills {filled}, and a replica has {promise.slots}"


def _decided(decision: Decision) -> str:
    entry, floor, ceiling = decision.entry_id, decision.floor, decision.ceiling
    if decision.timed and decision.begins_at > timezone.now():
        return f"Entry {entry} wants {floor} ready by {decision.begins_at:%H:%M} UTC."
    if floor == ceiling:
        return f"Entry {entry} is in force, and fixes it at {floor}."
    return f"Entry {entry} is in force, and keeps it between {floor} and {ceiling}."
