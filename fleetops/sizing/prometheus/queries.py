"""The user's own queries, each of which takes the place of what vLLM's metrics would say."""

import numpy as np

from fleetops.sizing.prometheus.server import Fault, Server
from fleetops.sizing.trace import Floats, Gauge

# Requests a second.
REQUESTS = "requests"
KINDS = (REQUESTS, *map(str, Gauge))
ADDITIVE = {REQUESTS, Gauge.READY, Gauge.RUNNING, Gauge.QUEUED}


def values_of(server: Server, kind: str, query: str, edges: Floats) -> Floats:
    """Each step takes the value at its end, since a rate looks back."""
    step_s = edges[1] - edges[0]
    found = server.stepped(query, edges[0], edges[-1], step_s)
    totals, terms = np.zeros(len(edges)), np.zeros(len(edges))
    for each in found:
        places = np.rint((each.times - edges[0]) / step_s).astype(int).clip(0, len(edges) - 1)
        totals[places] += each.values
        terms[places] += 1
    if kind not in ADDITIVE and terms.max() > 1:
        raise Fault(f"The query for {kind} gives several series, which cannot be added. Make it give one.")
    values = np.where((terms > 0) & (totals >= 0), totals, np.nan)
    if kind == Gauge.LATE_SHARE and (values > 1.001).any():
        raise Fault(f"The query for {kind} gives more than 1. It is a share, and not a percentage.")
    if kind == Gauge.COLD_START:
        # A gauge goes on showing the last start.
        return np.where(np.diff(values) == 0, np.nan, values[1:])
    return values[1:]
