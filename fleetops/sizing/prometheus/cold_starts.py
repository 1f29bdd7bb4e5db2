"""Times the cold starts of the replicas that appear in Prometheus."""

from collections.abc import Sequence

import numpy as np

from fleetops.sizing.prometheus.client import PrometheusClient, TimeSeries, one_of
from fleetops.sizing.prometheus.scrapes import MARGIN_S, SCRAPES_UNTIL_GONE, Grid
from fleetops.sizing.traffic.trace import Floats

MAX_START_S = 7200
PROCESS, POD = ("instance", "job"), ("pod", "namespace")
# A metric's name, and the labels that it shares with a replica's series.
Metric = tuple[str, tuple[str, str]]
PROCESS_STARTED, UP = ("process_start_time_seconds", PROCESS), ("up", PROCESS)
POD_CREATED, RESTARTS = ("kube_pod_created", POD), ("kube_pod_container_status_restarts_total", POD)


def cold_starts(server: PrometheusClient, grid: Grid, replicas: Sequence[Sequence[TimeSeries]]) -> Floats:
    """Returns each step's mean time from a pod's creation, or its process's start, to its first scrape."""
    running = [series[0] for series in replicas]
    stretches = [(each, first) for each in running for first, _ in grid.stretches(each)]
    appearances = [(each, first) for each, first in stretches if grid.edges[0] <= first < grid.edges[-1]]
    if not appearances:
        return np.full(len(grid.edges) - 1, np.nan)
    firsts = [first for _, first in appearances]
    found = {}
    for metric, labels in (PROCESS_STARTED, UP, POD_CREATED, RESTARTS):
        names = {each.labels[labels[0]] for each, _ in appearances if labels[0] in each.labels}
        among = one_of(labels[0], names)
        window = (min(firsts) - MARGIN_S, max(firsts) + MARGIN_S)
        found[metric, labels] = server.scraped(f"{metric}{{{among}}}", *window) if names else []
    lengths_s = np.array([_cold_start_s(*each, found, running, grid.scrape_s) for each in appearances])
    timed = ~np.isnan(lengths_s)
    totals_s, _ = np.histogram(np.array(firsts)[timed], grid.edges, weights=lengths_s[timed])
    counted, _ = np.histogram(np.array(firsts)[timed], grid.edges)
    means_s: Floats = totals_s / np.where(counted > 0, counted, np.nan)
    return means_s


def _cold_start_s(
    replica: TimeSeries,
    first: float,
    found: dict[Metric, list[TimeSeries]],
    running: Sequence[TimeSeries],
    scrape_s: float,
) -> float:
    def own(metric: Metric) -> list[TimeSeries]:
        shared = {label: replica.labels.get(label) for label in metric[1]}
        return [each for each in found[metric] if all(each.labels.get(k) == v for k, v in shared.items())]

    def stated(metric: Metric) -> list[float]:
        return [each.values[each.times >= first][0] for each in own(metric) if each.times[-1] >= first]

    # After a Prometheus outage every replica seems new, so some series must show that scraping was working.
    since, until = first - (1 + SCRAPES_UNTIL_GONE) * scrape_s, first - scrape_s
    other_series = (*own(UP), *own(POD_CREATED), *running)
    if not any(((since <= each.times) & (each.times <= until)).any() for each in other_series):
        return np.nan
    beginnings = ([] if any(stated(RESTARTS)) else stated(POD_CREATED)) + stated(PROCESS_STARTED)
    last_seen = replica.times[replica.times < first].max(initial=first - MAX_START_S)
    began = next((each for each in beginnings if last_seen < each < first), np.nan)
    # On average it was ready for half an interval before it was scraped.
    return float(first - began - min(scrape_s, first - began) / 2)
