"""Evaluates the user's `--query` expressions, each of which replaces one of vLLM's metrics."""

from collections.abc import Callable

import numpy as np

from fleetops.sizing.prometheus.client import PrometheusClient, PrometheusError
from fleetops.sizing.traffic.trace import Floats, Gauge

# Requests a second.
REQUESTS = "requests"
KINDS = (REQUESTS, *map(str, Gauge))
ADDITIVE = {REQUESTS, Gauge.READY, Gauge.RUNNING, Gauge.QUEUED}
STORED_PRECISION_S = 0.01


def values_of(server: PrometheusClient, kind: str, query: str, edges: Floats) -> Floats:
    """Returns the query's value at the end of each step, since a rate looks backwards."""
    return _at_edges(server, kind, query, edges)[1:]


def starts_of(
    server: PrometheusClient, query: str, edges: Floats, last_stored_s: Callable[[], float]
) -> Floats:
    """Returns each step's new cold start. The gauge keeps showing the last one, so only a change counts."""
    values = _at_edges(server, Gauge.COLD_START, query, edges)
    known = np.flatnonzero(values > 0)
    if len(known):
        before_s = last_stored_s() if known[0] else np.nan
        is_same = np.diff(values[known], prepend=np.nan) == 0
        is_same[0] = abs(values[known[0]] - before_s) <= STORED_PRECISION_S
        values[known[is_same]] = np.nan
    return np.where(values > 0, values, np.nan)[1:]


def _at_edges(server: PrometheusClient, kind: str, query: str, edges: Floats) -> Floats:
    step_s = edges[1] - edges[0]
    found = server.query_range(query, edges[0], edges[-1], step_s)
    totals, terms = np.zeros(len(edges)), np.zeros(len(edges))
    for each in found:
        indexes = np.rint((each.times - edges[0]) / step_s).astype(int).clip(0, len(edges) - 1)
        totals[indexes] += each.values
        terms[indexes] += 1
    if kind not in ADDITIVE and terms.max() > 1:
        raise PrometheusError(
            f"The query for {kind} gives several series, which cannot be added. Make it give one."
        )
    values = np.where((terms > 0) & (totals >= 0), totals, np.nan)
    if kind == Gauge.LATE_SHARE and (values > 1.001).any():
        raise PrometheusError(f"The query for {kind} gives more than 1. It is a share, and not a percentage.")
    return values
