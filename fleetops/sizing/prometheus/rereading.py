"""Makes the cold starts of a time that is polled again replace those that were polled before."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from fleetops.fleets.models import Fleet
from fleetops.record import log
from fleetops.sizing.traffic.stored_starts import READ, Origin, stored_starts
from fleetops.sizing.traffic.trace import Gauge, Trace


def replacing_starts(fleet: Fleet, trace: Trace) -> Trace:
    """With a 0 in each step that had a polled start and has none, since an unknown value replaces nothing."""
    since, until = (datetime.fromtimestamp(trace.start + at_s, UTC) for at_s in (0, trace.span_s))
    earlier = [each.at for each in stored_starts(fleet, since, until) if each.origin == Origin.POLLED]
    steps = trace.steps_at(np.array([at.timestamp() - trace.start for at in earlier]))
    starts_s = trace.gauge(Gauge.COLD_START).copy()
    # Where Prometheus knows nothing, as beyond its retention, what is stored stays.
    gone = steps[np.isnan(starts_s[steps]) & ~np.isnan(trace.counts[steps])]
    starts_s[gone] = 0
    return replace(trace, gauges={**trace.gauges, Gauge.COLD_START: starts_s})


def compare_starts_again(fleet: Fleet) -> None:
    """So that all of the fleet's stored starts are compared with its entries, and not only the new ones."""
    with log.appending():
        fleet.refresh_from_db(fields=["published_starts"])
        if fleet.published_starts.pop(READ, None):
            fleet.save(update_fields=["published_starts"])
