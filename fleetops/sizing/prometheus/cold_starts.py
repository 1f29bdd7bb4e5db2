"""Cold starts: from a pod's creation, or else its process's start, until it first answers a scrape."""

import re
from collections.abc import Sequence

import numpy as np

from fleetops.sizing.prometheus.client import PrometheusClient, Samples, matcher
from fleetops.sizing.prometheus.scrapes import MARGIN_S, SCRAPES_UNTIL_GONE, Grid
from fleetops.sizing.traffic.trace import Floats

LONGEST_START_S = 7200
PROCESS, POD = ("instance", "job"), ("pod", "namespace")
# Each with the labels that it shares with a replica's series.
PROCESS_STARTED, UP = ("process_start_time_seconds", PROCESS), ("up", PROCESS)
POD_CREATED, RESTARTS = ("kube_pod_created", POD), ("kube_pod_container_status_restarts_total", POD)


def cold_starts(server: PrometheusClient, grid: Grid, replicas: Sequence[Sequence[Samples]]) -> Floats:
    running = [series[0] for series in replicas]
    spells = [(each, first) for each in running for first, _ in grid.spells(each)]
    comings = [(each, first) for each, first in spells if grid.edges[0] <= first < grid.edges[-1]]
    if not comings:
        return np.full(len(grid.edges) - 1, np.nan)
    firsts = [first for _, first in comings]
    found = {}
    for metric, labels in (PROCESS_STARTED, UP, POD_CREATED, RESTARTS):
        names = {each.labels[labels[0]] for each, _ in comings if labels[0] in each.labels}
        among = matcher(labels[0], "|".join(map(re.escape, sorted(names))), "=~")
        window = (min(firsts) - MARGIN_S, max(firsts) + MARGIN_S)
        found[metric, labels] = server.scraped(f"{metric}{{{among}}}", *window) if names else []
    lengths_s = np.array([_length_s(each, first, found, running, grid.scrape_s) for each, first in comings])
    timed = ~np.isnan(lengths_s)
    totals_s, _ = np.histogram(np.array(firsts)[timed], grid.edges, weights=lengths_s[timed])
    counted, _ = np.histogram(np.array(firsts)[timed], grid.edges)
    means_s: Floats = totals_s / np.where(counted > 0, counted, np.nan)
    return means_s


def _length_s(
    replica: Samples,
    first: float,
    found: dict[tuple[str, tuple[str, str]], list[Samples]],
    running: Sequence[Samples],
    scrape_s: float,
) -> float:
    def own(source: tuple[str, tuple[str, str]]) -> list[Samples]:
        return [
            each
            for each in found[source]
            if all(each.labels.get(n) == replica.labels.get(n) for n in source[1])
        ]

    def stated(source: tuple[str, tuple[str, str]]) -> list[float]:
        return [each.values[each.times >= first][0] for each in own(source) if each.times[-1] >= first]

    # After an outage of Prometheus every replica seems to come at once, however long it has been ready.
    since, until = first - (1 + SCRAPES_UNTIL_GONE) * scrape_s, first - scrape_s
    witnesses = (*own(UP), *own(POD_CREATED), *running)
    if not any(((since <= each.times) & (each.times <= until)).any() for each in witnesses):
        return np.nan
    beginnings = ([] if any(stated(RESTARTS)) else stated(POD_CREATED)) + stated(PROCESS_STARTED)
    last_seen = replica.times[replica.times < first].max(initial=first - LONGEST_START_S)
    began = next((each for each in beginnings if last_seen < each < first), np.nan)
    # On average it was ready for half an interval before it was scraped.
    return float(first - began - min(scrape_s, first - began) / 2)
