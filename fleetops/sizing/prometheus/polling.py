"""Asks each Prometheus in its turn. Any poll may be repeated or lost."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
from django.db.models import Q
from django.utils import timezone

from fleetops.fleets.models import Alert, Fleet
from fleetops.record import log
from fleetops.sizing.models import Prometheus
from fleetops.sizing.observed import check_size
from fleetops.sizing.prometheus.client import POLL_TIMEOUT_S, PrometheusError, open_client
from fleetops.sizing.prometheus.intervals import REREAD_POLLS, PolledInterval, next_interval, period_s
from fleetops.sizing.traffic import store
from fleetops.sizing.traffic.stored_starts import PROGRESS_KEY, Origin, stored_starts
from fleetops.sizing.traffic.trace import Gauge, Trace

logger = logging.getLogger(__name__)

# After this long, a call begins no further piece.
BUDGET_S = 10
# Longer than any visit, or a second worker would take a slow one over, and neither would finish.
LEASE = timedelta(seconds=2 * POLL_TIMEOUT_S)
STALE_AFTER_POLLS = 10
WILL_CATCH_UP = "What is missed meanwhile is read later."
UNEXPECTED_ERROR = "Its figures could not be read. The site's log has the cause."
MIXED = "The selector matches several models, so nothing is stored. Add model_name to --selector."
NO_DATA = "Prometheus answers, but has had no traffic figures for a while. Check its targets, and --selector."


def poll_all() -> None:
    forget_unused()
    deadline = time.monotonic() + BUDGET_S
    due = Prometheus.objects.select_related("fleet").order_by("due_at")
    while time.monotonic() < deadline and (source := due.filter(due_at__lte=timezone.now()).first()):
        # Claimed first, so that neither a second worker nor a crash has it asked again at once.
        leased_until = timezone.now() + LEASE
        if Prometheus.objects.filter(pk=source.pk, due_at=source.due_at).update(due_at=leased_until):
            source.due_at = leased_until
            try:
                _poll(source)
            except Exception:
                # One fleet's fault must not hold up the others' polls, nor go unseen.
                logger.exception("%s: its Prometheus could not be read", source.fleet)
                source.fleet.alert(Alert.CANNOT_POLL, f"{UNEXPECTED_ERROR} {WILL_CATCH_UP}")
    # A decision can settle it, with no new figures.
    for fleet in Fleet.objects.live().filter(alerts__has_key=Alert.SIZE_DIFFERS.value):
        check_size(fleet)


def await_backfill(fleet: Fleet, report: Callable[[str], object]) -> None:
    """Advice just after `fleet add` would otherwise rest on a part of the traffic, or on none."""
    reached, deadline = None, 0.0
    while source := Prometheus.objects.select_related("fleet").filter(fleet=fleet).first():
        lately = timezone.now() - timedelta(seconds=STALE_AFTER_POLLS * period_s(source))
        if source.polled_until > lately or Alert.CANNOT_POLL in source.fleet.alerts:
            return
        if reached is None:
            report(f"Waiting for the site to read {fleet}'s Prometheus.")
        if source.polled_until != reached:
            reached, deadline = source.polled_until, time.monotonic() + 3 * BUDGET_S
        elif time.monotonic() > deadline:
            report(f"It has been read only up to {reached:%d %b %H:%M} UTC. Is the site running?")
            return
        time.sleep(0.5)


def forget_unused() -> None:
    """With their credentials."""
    for unused in Prometheus.objects.filter(
        Q(fleet__in=Fleet.objects.metered()) | Q(fleet__removed_at__isnull=False)
    ):
        unused.delete()


def _poll(source: Prometheus) -> None:
    # `fleet set` moves due_at, so what was read with the settings before it is dropped.
    unchanged = Prometheus.objects.filter(pk=source.pk, due_at=source.due_at).exclude(
        fleet__in=Fleet.objects.metered()
    )
    try:
        with open_client(source.url, source.headers) as server:
            interval = next_interval(server, source, timezone.now().timestamp())
    except PrometheusError as error:
        if unchanged.update(due_at=_next_due(source)):
            source.fleet.alert(Alert.CANNOT_POLL, f"{error.summary} {WILL_CATCH_UP}")
        return
    if interval is None or not unchanged.exists():
        unchanged.update(due_at=_next_due(source))
        return
    if _is_backfilling(source):
        _reset_cold_start_progress(source.fleet)
    store.store(source.fleet, _erase_missing_starts(source.fleet, interval.trace))
    polled_until = datetime.fromtimestamp(interval.trace.start + interval.trace.span_s, UTC)
    unchanged.update(
        polled_until=polled_until, due_at=_next_due(source) if interval.caught_up else timezone.now()
    )
    source.fleet.alert(Alert.CANNOT_POLL, _alert_for(source, interval) if interval.caught_up else "")
    if interval.caught_up:
        check_size(source.fleet)


def _is_backfilling(source: Prometheus) -> bool:
    """Whether it is far behind, or behind the time whose cold starts were taken to be final."""
    period, progress = (
        timedelta(seconds=period_s(source)),
        source.fleet.published_starts.get(PROGRESS_KEY, {}),
    )
    if progress.get("settled") and source.polled_until - REREAD_POLLS * period < datetime.fromisoformat(
        progress["settled"]
    ):
        return True
    return source.polled_until < timezone.now() - STALE_AFTER_POLLS * period


def _next_due(source: Prometheus) -> datetime:
    return timezone.now() + timedelta(seconds=period_s(source))


def _alert_for(source: Prometheus, interval: PolledInterval) -> str:
    if interval.mixed:
        return MIXED
    known = store.extent(source.fleet)
    lately = timezone.now() - timedelta(seconds=STALE_AFTER_POLLS * period_s(source))
    # A fleet that may sleep has no series while it does.
    has_no_data = not (known and known[1] > lately) and source.fleet.decision_in_force().floor > 0
    return NO_DATA if has_no_data else ""


def _erase_missing_starts(fleet: Fleet, trace: Trace) -> Trace:
    """With a 0 in each step that had a polled start and has none, since an unknown value replaces nothing."""
    since, until = (datetime.fromtimestamp(trace.start + at_s, UTC) for at_s in (0, trace.span_s))
    earlier = [each.at for each in stored_starts(fleet, since, until) if each.origin == Origin.POLLED]
    steps = trace.steps_at(np.array([at.timestamp() - trace.start for at in earlier]))
    starts_s = trace.gauge(Gauge.COLD_START).copy()
    # Where Prometheus knows nothing, as beyond its retention, what is stored stays.
    gone = steps[np.isnan(starts_s[steps]) & ~np.isnan(trace.counts[steps])]
    starts_s[gone] = 0
    return replace(trace, gauges={**trace.gauges, Gauge.COLD_START: starts_s})


def _reset_cold_start_progress(fleet: Fleet) -> None:
    """So that all of the fleet's stored starts are compared with its entries, and not only the new ones."""
    with log.appending():
        fleet.refresh_from_db(fields=["published_starts"])
        if fleet.published_starts.pop(PROGRESS_KEY, None):
            fleet.save(update_fields=["published_starts"])
