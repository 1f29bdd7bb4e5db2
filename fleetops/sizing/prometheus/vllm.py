"""Derives a fleet's traffic, gauges and cold starts from vLLM's metrics."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fleetops.sizing.prometheus.client import PrometheusClient, TimeSeries, matcher
from fleetops.sizing.prometheus.scrapes import MARGIN_S, SCRAPES_UNTIL_GONE, Grid
from fleetops.sizing.traffic.trace import COUNTS, Floats, Gauge

RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
FINISHED = "vllm:request_success_total"
HISTOGRAMS = {
    Gauge.QUEUE_TIME: "vllm:request_queue_time_seconds",
    Gauge.SERVICE_TIME: "vllm:request_inference_time_seconds",
    Gauge.LATENCY: "vllm:e2e_request_latency_seconds",
    Gauge.PROMPT_TOKENS: "vllm:request_prompt_tokens",
    Gauge.OUTPUT_TOKENS: "vllm:request_generation_tokens",
}
BOUND = re.compile(r"-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?")
MODEL = "model_name"
# One server has a series for each of its data-parallel engines.
ENGINE = "engine"
MAX_START_S = 7200
PROCESS, POD = ("instance", "job"), ("pod", "namespace")
# A metric's name, and the labels that it shares with a replica's series.
Metric = tuple[str, tuple[str, str]]
PROCESS_STARTED, UP = ("process_start_time_seconds", PROCESS), ("up", PROCESS)
POD_CREATED, RESTARTS = ("kube_pod_created", POD), ("kube_pod_container_status_restarts_total", POD)


def selection(metric: str, *matchers: str) -> str:
    return f"{metric}{{{','.join(filter(None, matchers))}}}"


def names_models(selector: str) -> bool:
    return bool(re.search(rf"(^|,)\s*{MODEL}\s*=", selector))


def grouped(found: Iterable[TimeSeries], label: str) -> dict[str, list[TimeSeries]]:
    groups = defaultdict(list)
    for each in found:
        groups[each.labels.get(label, "")].append(each)
    return groups


def replicas_in(found: Iterable[TimeSeries]) -> list[list[TimeSeries]]:
    groups = defaultdict(list)
    for each in found:
        groups[frozenset(item for item in each.labels.items() if item[0] != ENGINE)].append(each)
    return list(groups.values())


class VllmMetrics:
    """Reads vLLM's metrics for one interval."""

    def __init__(
        self, server: PrometheusClient, selector: str, grid: Grid, running: Sequence[TimeSeries]
    ) -> None:
        self._server, self._selector, self._grid, self._running = server, selector, grid, running
        self._window = (grid.edges[0] - MARGIN_S, grid.edges[-1] + MARGIN_S)
        self._replicas = replicas_in(running)
        models = grid.present(grouped(running, MODEL).values())
        # Where the selector matches a second model, the traffic may not be this fleet's.
        self.mixed = (models.max(axis=1) > 1) & (not names_models(selector))
        self._known = (models.min(axis=1) > 0) & ~self.mixed

    def series(self, targets_s: Floats) -> dict[str, Floats]:
        """Returns each series by name. `targets_s` has the queue-time target in force in each step."""
        grid, waiting, finished = self._grid, self._scraped(WAITING), self._scraped(FINISHED)
        series = {
            Gauge.READY.value: grid.present(self._replicas).mean(axis=1),
            Gauge.RUNNING.value: grid.mean(self._running),
            Gauge.QUEUED.value: grid.mean(waiting),
        }
        if finished:
            # vLLM counts a request as it ends, so a full fleet's arrivals show only in its growing queue.
            series[COUNTS] = np.maximum(0, grid.increase(finished) + grid.change([*self._running, *waiting]))
        for gauge, name in HISTOGRAMS.items():
            counted = grid.increase(self._scraped(f"{name}_count"))
            if counted.any():
                counted = np.where(counted > 1e-6, counted, np.nan)
                series[gauge] = grid.increase(self._scraped(f"{name}_sum")) / counted
                if gauge == Gauge.QUEUE_TIME:
                    on_time = self._within_target(targets_s) / counted
                    series[Gauge.LATE_SHARE] = np.clip(1 - on_time, 0, 1).round(6)
        known = {name: np.where(self._known, values, np.nan) for name, values in series.items()}
        starts = _cold_starts(self._server, grid, self._replicas)
        return known | {Gauge.COLD_START: np.where(self.mixed, np.nan, starts)}

    def _within_target(self, targets_s: Floats) -> Floats:
        """Counts requests in the nearest bucket at or under the target, which overestimates late ones."""
        buckets = f"{HISTOGRAMS[Gauge.QUEUE_TIME]}_bucket"
        since, until = self._window
        listing = (
            f"count by (le) (last_over_time({selection(buckets, self._selector)}[{until - since:.0f}s]))"
        )
        # The same bound is "1.0" or "1", depending on the versions of vLLM and Prometheus.
        listed = {each.labels.get("le", "") for each in self._server.query(listing, until)}
        spellings = set(filter(BOUND.fullmatch, listed))
        counts = np.full(len(targets_s), np.nan)
        for target_s in np.unique(targets_s):
            if bounds := [float(each) for each in spellings if float(each) <= target_s]:
                pattern = "|".join(re.escape(each) for each in spellings if float(each) == max(bounds))
                within = self._grid.increase(self._scraped(buckets, matcher("le", pattern, "=~")))
                counts = np.where(targets_s == target_s, within, counts)
        return counts

    def _scraped(self, metric: str, *more: str) -> list[TimeSeries]:
        return self._server.scraped(selection(metric, self._selector, *more), *self._window)


def _cold_starts(server: PrometheusClient, grid: Grid, replicas: Sequence[Sequence[TimeSeries]]) -> Floats:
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
        among = matcher(labels[0], "|".join(map(re.escape, sorted(names))), "=~")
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
