"""Imports traffic that was read from files into a fleet's history, and withdraws imports."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

import numpy as np
from django.db.models import Max
from django.utils import timezone

from fleetops.access import audit
from fleetops.access.models import Event, Scope
from fleetops.access.permissions import Actor, author_of, require
from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.record.text import checked_text
from fleetops.sizing.cycles import cycle_at
from fleetops.sizing.models import Import, RevisionReason
from fleetops.sizing.observed import check_size
from fleetops.sizing.traffic import changes, layers
from fleetops.sizing.traffic.hours import HOUR
from fleetops.sizing.traffic.layers import LayerRemoval
from fleetops.sizing.traffic.store import StoreResult, extent, load, store
from fleetops.sizing.traffic.trace import Trace
from fleetops.sizing.traffic.validation import find_impossible_value, find_mismatch
from fleetops.times import rfc3339

# How far another host's clock may be ahead.
CLOCK_SKEW_S = 60


@dataclass(frozen=True)
class ImportResult:
    # The trace as it was stored, with notes on where it was placed.
    trace: Trace
    stored: StoreResult
    # None after a dry run, or if nothing was new.
    number: int | None


def import_traffic(
    actor: Actor,
    fleet: Fleet,
    trace: Trace,
    start: datetime | None = None,
    *,
    files: Sequence[str] = (),
    force: bool = False,
    dry_run: bool = False,
) -> ImportResult:
    require(actor, Scope.DECIDE, fleet.id)
    if trace.dated and start:
        raise Refusal("--start is for traffic without dates, but this traffic has its own. Leave it out.")
    digest = "" if trace.dated else _digest_of(trace)
    if digest:
        start, note = _choose_start(fleet, trace, digest, start)
        trace = replace(trace, start=start.timestamp(), dated=True, notes=(*trace.notes, note))
    trace = _trim_to_past(trace, "--start" if digest else "the file's dates and their time zone")
    trace = _check_plausible(fleet, trace, force=force)
    source = _new_import(actor, fleet, trace, files)

    def register() -> Import:
        source.number = 1 + (fleet.imports.aggregate(last=Max("number"))["last"] or 0)
        source.save()
        if start:
            place = {"started_at": start, "source": source}
            fleet.undated_imports.update_or_create(digest=digest, defaults=place)
        audit.log_event(actor, Event.Topic.OPERATION, f"stored {source}", fleet.id)
        return source

    stored = store(fleet, trace, register, dry_run=dry_run)
    if not dry_run:
        check_size(fleet)
    return ImportResult(trace, stored, source.number)


def _new_import(actor: Actor, fleet: Fleet, trace: Trace, files: Sequence[str]) -> Import:
    return Import(
        fleet=fleet,
        author=author_of(actor).username,
        imported_at=timezone.now(),
        # A file name may contain bytes that are not text.
        files=["".join(each if each.isprintable() else "?" for each in name) for name in files],
        began_at=datetime.fromtimestamp(math.floor(trace.start), UTC),
        ended_at=datetime.fromtimestamp(math.ceil(trace.start + trace.span_s), UTC),
        requests=trace.total,
        series=sorted(name for name, values in trace.series.items() if not np.isnan(values).all()),
    )


def _check_plausible(fleet: Fleet, trace: Trace, *, force: bool) -> Trace:
    problem, remedy = find_impossible_value(trace), "Check the file's columns and their units."
    if not problem:
        problem = find_mismatch(fleet, trace)
        remedy = f"Check the file. {_withdrawal_hint(fleet, trace)}"
    if problem and not force:
        raise Refusal(f"{problem} Nothing was imported. {remedy} --force imports it as it is.")
    return replace(trace, notes=(*trace.notes, problem)) if problem else trace


def _withdrawal_hint(fleet: Fleet, trace: Trace) -> str:
    since, until = trace.period
    replaced = fleet.layers.filter(started_at__gt=since - HOUR, started_at__lt=until).exclude(source=None)
    if number := replaced.aggregate(last=Max("source__number"))["last"]:
        return (
            f"It covers the same time as import {number}. If that import is the wrong one, withdraw it "
            f"first: `imports withdraw {fleet} {number} --why REASON`."
        )
    return f"If an earlier import is wrong, withdraw it (`imports list {fleet}`)."


def _digest_of(trace: Trace) -> str:
    series = [trace.counts] if trace.known_s else [trace.gauges[name] for name in sorted(trace.gauges)]
    return hashlib.sha256(np.nan_to_num(np.hstack([trace.step_s, *series]), nan=-1).astype("<f8")).hexdigest()


def _choose_start(fleet: Fleet, trace: Trace, digest: str, start: datetime | None) -> tuple[datetime, str]:
    earlier = fleet.undated_imports.filter(digest=digest).values_list("started_at", flat=True).first()
    more = ""
    if start and earlier and start != earlier:
        more = f" The copy that was put at {rfc3339(earlier)} stays."
    elif earlier:
        start, more = earlier, " An earlier import of it began there too."
    elif not start:
        span = timedelta(seconds=trace.span_s)
        start = cycle_at(fleet, cycle_at(fleet, timezone.now()).begins - span).begins
        more = " Choose another start with --start TIME."
        if trace.known_s and load(fleet, start, start + span).known_s and (known := extent(fleet)):
            # A guessed start must not replace traffic whose time is known.
            more = f" That is before the traffic already stored; --start {rfc3339(start)} would replace some."
            start = cycle_at(fleet, known[0] - span).begins
    return start, f"The traffic has no dates, so it begins at {rfc3339(start)}.{more}"


def _trim_to_past(trace: Trace, what_to_check: str) -> Trace:
    unknown = np.isnan([trace.counts, *trace.gauges.values()]).min(axis=0)
    if unknown.all():
        raise Refusal("There is nothing to import: every value is empty.")
    leading_s, trailing_s = unknown.argmin() * trace.step_s, unknown[::-1].argmin() * trace.step_s
    trace = trace.between(leading_s, trace.span_s - trailing_s)
    ahead_s = trace.start + trace.span_s - timezone.now().timestamp() - CLOCK_SKEW_S
    if ahead_s <= 0:
        return trace
    if ahead_s > trace.step_s or len(trace.counts) == 1:
        raise Refusal(f"The traffic runs into the future, so nothing was imported. Check {what_to_check}.")
    notes = (*trace.notes, "Its last interval is not over yet, and is left out.")
    return replace(trace.between(0, trace.span_s - trace.step_s), notes=notes)


def withdraw(
    actor: Actor,
    fleet: Fleet,
    number: int,
    why: str,
    *,
    since: datetime | None = None,
    until: datetime | None = None,
    dry_run: bool = False,
) -> LayerRemoval:
    require(actor, Scope.DECIDE, fleet.id)
    reason = checked_text(why, "The reason")
    if (source := fleet.imports.filter(number=number).first()) is None:
        raise Refusal(f"{fleet} has no import {number}. `imports list {fleet}` shows their numbers.")
    if since and until and since >= until:
        raise Refusal("--until must be later than --from.")
    since = max(since or source.began_at, source.began_at)
    until = min(until or source.ended_at, source.ended_at)
    version, removal = changes.version(fleet), _checked_removal(source, since, until)
    if dry_run:
        return removal
    with changes.locked(fleet):
        if changes.version(fleet) != version:
            removal = _checked_removal(source, since, until)
        layers.remove(removal)
        changes.apply(fleet, removal.edit, RevisionReason.WITHDRAWAL)
        author = author_of(actor).username
        source.withdrawals.create(author=author, reason=reason, began_at=since, ended_at=until)
        if not source.layers.exists():
            # The start may have been the mistake, so a new import of the same files does not reuse it.
            source.places.all().delete()
        period = f"from {rfc3339(since)} until {rfc3339(until)}"
        audit.log_event(actor, Event.Topic.OPERATION, f"withdrew {source}, {period}: {reason}", fleet.id)
    check_size(fleet)
    return removal


def _checked_removal(source: Import, since: datetime, until: datetime) -> LayerRemoval:
    if not source.layers.exists():
        raise Refusal(f"Import {source.number} of {source.fleet} is already withdrawn.")
    if since < until and (removal := layers.plan_removal(source, since, until)).layers:
        return removal
    raise Refusal(
        f"Import {source.number} of {source.fleet} has no traffic in that time. "
        f"It was stored from {rfc3339(source.began_at)} until {rfc3339(source.ended_at)}."
    )
