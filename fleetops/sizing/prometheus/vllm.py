"""What vLLM's metrics say of a fleet."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from fleetops.sizing.prometheus.client import PrometheusClient, Samples, matcher
from fleetops.sizing.prometheus.cold_starts import cold_starts
from fleetops.sizing.prometheus.scrapes import MARGIN_S, Grid
from fleetops.sizing.traffic.hours import COUNTS
from fleetops.sizing.traffic.trace import Floats, Gauge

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


def selection(metric: str, *matchers: str) -> str:
    return f"{metric}{{{','.join(filter(None, matchers))}}}"


def names_models(selector: str) -> bool:
    return bool(re.search(rf"(^|,)\s*{MODEL}\s*=", selector))


def grouped(found: Iterable[Samples], label: str) -> dict[str, list[Samples]]:
    groups = defaultdict(list)
    for each in found:
        groups[each.labels.get(label, "")].append(each)
    return groups


def replicas_in(found: Iterable[Samples]) -> list[list[Samples]]:
    groups = defaultdict(list)
    for each in found:
        groups[frozenset(item for item in each.labels.items() if item[0] != ENGINE)].append(each)
    return list(groups.values())


class VllmMetrics:
    """Of one piece of time."""

    def __init__(
        self, server: PrometheusClient, selector: str, grid: Grid, running: Sequence[Samples]
    ) -> None:
        self._server, self._selector, self._grid, self._running = server, selector, grid, running
        self._window = (grid.edges[0] - MARGIN_S, grid.edges[-1] + MARGIN_S)
        self._replicas = replicas_in(running)
        models = grid.present(grouped(running, MODEL).values())
        # Where the selector matches a second model, the traffic is not known to be this fleet's.
        self.mixed = (models.max(axis=1) > 1) & (not names_models(selector))
        self._known = (models.min(axis=1) > 0) & ~self.mixed

    def series(self, targets_s: Floats) -> dict[str, Floats]:
        """`targets_s` has the queue-time target in force in each step."""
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
                    series[Gauge.LATE_SHARE] = np.clip(1 - self._in_time(targets_s) / counted, 0, 1).round(6)
        known = {name: np.where(self._known, values, np.nan) for name, values in series.items()}
        starts = cold_starts(self._server, grid, self._replicas)
        return known | {Gauge.COLD_START: np.where(self.mixed, np.nan, starts)}

    def _in_time(self, targets_s: Floats) -> Floats:
        """By the nearest bucket at or under the target, which errs toward late."""
        buckets = f"{HISTOGRAMS[Gauge.QUEUE_TIME]}_bucket"
        since, until = self._window
        listing = (
            f"count by (le) (last_over_time({selection(buckets, self._selector)}[{until - since:.0f}s]))"
        )
        # The same bound is "1.0" or "1", by the versions of the server and of Prometheus.
        listed = {each.labels.get("le", "") for each in self._server.at(listing, until)}
        spellings = set(filter(BOUND.fullmatch, listed))
        in_time = np.full(len(targets_s), np.nan)
        for target_s in np.unique(targets_s):
            if bounds := [float(each) for each in spellings if float(each) <= target_s]:
                pattern = "|".join(re.escape(each) for each in spellings if float(each) == max(bounds))
                within = self._grid.increase(self._scraped(buckets, matcher("le", pattern, "=~")))
                in_time = np.where(targets_s == target_s, within, in_time)
        return in_time

    def _scraped(self, metric: str, *more: str) -> list[Samples]:
        return self._server.scraped(selection(metric, self._selector, *more), *self._window)
