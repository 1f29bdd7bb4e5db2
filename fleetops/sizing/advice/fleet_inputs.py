"""Gathers the inputs of advice for a fleet of this site: traffic, profile, cold starts and evidence."""

import math
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import islice

import numpy as np
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.fleets.controller.autoscaler import EXTERNAL_START_S, RECENT_STARTS
from fleetops.fleets.models import Fleet
from fleetops.record.models import Body, Entry, Kind, Relation
from fleetops.sizing.advice.inputs import MIN_TIMED, AdviceInputs, FleetFacts, inputs_of
from fleetops.sizing.advice.options import AdviceOptions
from fleetops.sizing.models import Profile
from fleetops.sizing.performance.config_changes import last_replica_change
from fleetops.sizing.performance.profiles import parse_replica_model
from fleetops.sizing.simulation.fleet_model import Size
from fleetops.sizing.traffic import store
from fleetops.sizing.traffic.history import known_until, trace_of
from fleetops.sizing.traffic.trace import Gauge, Trace
from serving.protocol.messages import RuntimeKind
from serving.protocol.routing_table import RoutingPolicy

SHAPES_CITED = 7


def inputs_for(fleet: Fleet, options: AdviceOptions, now: datetime) -> AdviceInputs:
    trace, assumed = _latest_traffic(fleet, options.cycles, now), []
    if change := last_replica_change(fleet, now):
        trace = _without_cold_starts_before(trace, change.time)
        earlier = trace.requests.arrived_s < change.time.timestamp() - trace.start
        if np.count_nonzero(~earlier) >= MIN_TIMED or _profile_of(fleet):
            service_s = np.where(earlier, np.nan, trace.requests.service_s)
            trace = replace(trace, requests=replace(trace.requests, service_s=service_s))
        elif (trace.requests.service_s[earlier] > 0).any():
            assumed.append("Requests take as long as they did before the configuration changed.")
    if fleet.backend.routed_here and fleet.policy != RoutingPolicy.LEAST_LOAD:
        assumed.append(f"Requests go to the least loaded replica, though the fleet routes by {fleet.policy}.")
    if not fleet.backend.routed_here:
        assumed.append("Requests wait in one queue, and autoscaling follows fleetops' own scaling rule.")
    if not (fleet.learned_slots or options.slots or fleet.backend.runtime == RuntimeKind.ENGINE):
        assumed.append(
            "A replica can really run its slots at once. The site has learned no limit of its own."
        )
    decision = fleet.decision_in_force()
    facts = FleetFacts(
        name=fleet.name,
        cycle_s=fleet.cycle_s,
        time_zone=fleet.time_zone,
        present=Size(decision.floor, decision.ceiling),
        slots=fleet.known_slots,
        queue_target_s=decision.queue_target_s,
        cold_starts_s=_cold_starts(fleet),
        profile=parse_replica_model(profile.pace) if (profile := _profile_of(fleet)) else None,
        queue_limit=fleet.queue_limit if fleet.backend.routed_here else None,
        max_wait_s=fleet.max_wait_s if fleet.backend.routed_here else None,
        max_replicas=fleet.backend.max_replicas,
        observed=not fleet.backend.routed_here,
        evidence=_evidence(fleet, trace, change),
        assumptions=assumed,
    )
    return inputs_of(trace, options, facts)


def _latest_traffic(fleet: Fleet, cycles: int, now: datetime) -> Trace:
    """Returns the last cycles up to now, or up to an earlier end if more of the traffic is known there."""
    cycle, imported = timedelta(seconds=fleet.cycle_s), store.extent(fleet)
    ends = [min(now, each).replace(microsecond=0) for each in (imported or ())[1:]]
    if fleet.backend.metered_here:
        ends.insert(0, (known_until(fleet, now) or now).replace(microsecond=0))
        if latest := fleet.traffic.measured().last():
            ends.insert(1, min(ends[0], latest.started_at + timedelta(minutes=10)))
    # A trace uses memory for every second, so start it no earlier than the traffic.
    counted = fleet.traffic.measured().values_list("started_at", flat=True)[:1]
    earliest = min([*counted, *(imported or ())], default=now)
    traces = [
        trace_of(fleet, until - min(cycles, math.ceil((until - earliest) / cycle)) * cycle, until)
        for until in dict.fromkeys(ends)
        if until > earliest
    ]
    if not (traces := [each for each in traces if each.total]):
        remedy = "Import some"
        if fleet.backend.routed_here:
            remedy = "Send it requests, `replay` a trace, or `import` one"
        raise Refusal(f"{fleet} has had no traffic in its last {cycles} cycles. {remedy}, and ask again.")
    return max(traces, key=lambda each: min(each.known_s, fleet.cycle_s))


def _without_cold_starts_before(trace: Trace, time: datetime) -> Trace:
    if (starts_s := trace.gauges.get(Gauge.COLD_START)) is None:
        return trace
    earlier = trace.start + trace.step_s * np.arange(len(starts_s)) < time.timestamp()
    return replace(trace, gauges={**trace.gauges, Gauge.COLD_START: np.where(earlier, np.nan, starts_s)})


def _profile_of(fleet: Fleet) -> Profile | None:
    """Returns the fleet's profile, unless its replicas have been reconfigured since."""
    profile = Profile.objects.filter(fleet=fleet).first()
    change = profile and last_replica_change(fleet, timezone.now())
    return None if profile and change and change.seq > profile.configuration_id else profile


def _cold_starts(fleet: Fleet) -> list[float]:
    if not fleet.backend.routed_here:
        return []
    if fleet.backend.server_urls:
        return [EXTERNAL_START_S]
    same_setup = fleet.replicas.started().filter(setup=fleet.replica_spec.setup)
    # New replicas will start as the latest did: from a standby, or fresh.
    latest = same_setup.first()
    rows = same_setup.filter(start_kind=latest.start_kind if latest else "")
    return [each or 0 for each in rows.values_list("cold_start_s", flat=True)[:RECENT_STARTS]]


def _evidence(fleet: Fleet, trace: Trace, change: Entry | None) -> list[int]:
    since = datetime.fromtimestamp(trace.start, UTC)
    shapes = fleet.shapes.filter(ended_at__gt=since, began_at__lt=since + timedelta(seconds=trace.span_s))
    latest = shapes.filter(withdrawn=False).order_by("-began_at")[:SHAPES_CITED]
    cited = list(latest.values_list("entry_id", flat=True))
    return sorted([*cited, *islice(_cold_start_entries(fleet, change), 1)])


def _cold_start_entries(fleet: Fleet, change: Entry | None) -> Iterator[int]:
    """Yields the entries on the cold starts that the advice uses, newest first."""
    rows = Body.objects.filter(fleet_id=fleet.id, kind=Kind.COLD_START, entry__gt=change.seq if change else 0)
    current = rows.exclude(backlinks__relation=Relation.SUPERSEDES).select_related("entry")
    for row in current.order_by("-entry_id")[:RECENT_STARTS]:
        # Only imported and polled starts have a window.
        if (body := row.entry.content).get("figures") and ("window" in body) != fleet.backend.routed_here:
            yield row.entry_id
