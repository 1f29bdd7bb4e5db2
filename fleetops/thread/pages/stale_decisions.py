"""Finds reasons why a decision in force may be out of date, in at most four bounded queries per fleet."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from django.db.models import OuterRef, Subquery

from fleetops.fleets.models import Fleet
from fleetops.record.models import Body, Kind
from fleetops.record.visibility import Reader
from fleetops.sizing.performance.config_changes import replica_changes
from fleetops.sizing.simulation.result import TARGET_SHARE
from fleetops.thread.pages.current_decision import CurrentDecision
from fleetops.thread.pages.shapes import PublishedShape, comparable_shapes, shapes_of

MAX_CONFIGURATIONS = 20
# Traffic has changed if the latest cycles all lie this factor outside those before the decision.
CHANGE_FACTOR, CYCLES_BEFORE, CYCLES_AFTER = 1.25, 7, 2
# The latest cycles are picked from this many, skipping any with less than this percentage of time covered.
CYCLES_READ, MIN_COVERAGE = 7, 80
# A change of less than this many replicas is no reason to decide again.
MIN_CHANGE = 0.25


@dataclass(frozen=True)
class StaleReason:
    text: str
    seq: int


# Maps a fleet, and whether the reader may read its withheld entries, to a version and its reasons.
_cache: dict[tuple[str, bool], tuple[tuple[object, ...], list[StaleReason]]] = {}


def stale_by_fleet(reader: Reader, decisions: Sequence[CurrentDecision]) -> dict[str, list[StaleReason]]:
    """Each fleet's reasons, cached until the fleet has a new entry or another decision comes into force."""
    newest = Body.objects.order_by("-entry_id").values_list("entry__digest", flat=True)
    fleets = Fleet.objects.filter(id__in=[each.fleet_id for each in decisions])
    latest = dict(fleets.values_list("id", Subquery(newest.filter(fleet_name=OuterRef("name"))[:1])))
    # The redaction of a withheld entry names no fleet.
    redaction, found = newest.filter(kind=Kind.REDACTION).first() if decisions else None, {}
    for each in decisions:
        key = each.fleet_id, each.fleet_id in reader.granted
        version = latest[each.fleet_id], redaction, each.decision.seq
        if (cached := _cache.get(key)) is None or cached[0] != version:
            cached = _cache[key] = version, stale_reasons(reader, each)
        found[each.fleet_id] = cached[1]
    return found


def stale_reasons(reader: Reader, current: CurrentDecision) -> list[StaleReason]:
    if not (decision := current.decision).body:
        return []
    changes = reader.readable().filter(
        fleet_id=current.fleet_id, redacted_by=None, kind=Kind.CONFIGURATION, entry__gt=decision.seq
    )
    newest_first = map(reader.show, changes.order_by("-entry_id")[:MAX_CONFIGURATIONS])
    changed = replica_changes((each.seq, each.body) for each in newest_first)
    stale = [StaleReason("the configuration has changed since", seq) for seq in islice(changed, 1)]
    stale += _changes_in_traffic(reader, current.fleet_id, decision.time)
    if not stale and current.outcome and "traffic" in (current.outcome.body.get("cause") or ""):
        stale.append(StaleReason("the traffic differs from what it was sized for", current.outcome.seq))
    return stale


def _changes_in_traffic(reader: Reader, fleet_id: str, decided_at: datetime) -> Iterator[StaleReason]:
    if not (since := shapes_of(reader, fleet_id, CYCLES_READ, began_at__gte=decided_at)):
        return
    earlier = shapes_of(reader, fleet_id, CYCLES_BEFORE, ended_at__lte=decided_at)
    cycles = _well_covered(comparable_shapes([*since, *earlier]))
    before, which = [each for each in cycles if each.began < decided_at], "any in the cycles before it"
    if not before:
        first = shapes_of(reader, fleet_id, CYCLES_READ, earliest=True, ended_at__gt=decided_at)
        cycles = _well_covered(comparable_shapes([*{each.seq: each for each in (*since, *first)}.values()]))
        before, which = cycles[:1], "that of its first cycle"
    if not (latest := [each for each in cycles if each.began >= decided_at][-CYCLES_AFTER:]):
        return
    seq, min_change = latest[-1].entry.seq, MIN_CHANGE if latest[-1].chart["unit"] == "replicas" else 0
    # A lower bound cannot be shown to be less than anything.
    exact_then, exact_now = (not any(each.is_lower_bound for each in group) for group in (before, latest))
    for name in ("peak", "mean"):
        then, now = ([getattr(each, name) for each in group] for group in (before, latest))
        if exact_then and min(now) > max(max(then) * CHANGE_FACTOR, max(then) + min_change):
            growth = f"{now[-1] / max(then) - 1:.0%} above" if max(then) else "above"
            yield StaleReason(f"{name} demand is {growth} {which}", seq)
            return
        if exact_now and max(now) < min(min(then) / CHANGE_FACTOR, min(then) - min_change):
            yield StaleReason(f"{name} demand is {1 - now[-1] / min(then):.0%} below {which}", seq)
            return
    shares = [each.figure("Requests within the target") for each in latest]
    if all(each is not None and each < 100 * TARGET_SHARE for each in shares):
        yield StaleReason(f"only {shares[-1]:g}% of the latest cycle's requests were within the target", seq)


def _well_covered(cycles: list[PublishedShape]) -> list[PublishedShape]:
    return [each for each in cycles if (each.figure("Time covered") or 0) >= MIN_COVERAGE]
