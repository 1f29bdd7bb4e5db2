"""Finds a gateway's count of a fleet's requests, which includes those that no replica saw."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fleetops.sizing.prometheus import engines
from fleetops.sizing.prometheus.client import NAME, TimeSeries, one_of, underscored

# A gateway is taken to serve the replicas with which it shares these labels.
PLACE = ("namespace", "cluster")
# Two scrapes of one process differ in some of these labels.
SCRAPE = ("job", "instance", "service", "endpoint", "prometheus")
# The endpoint picker counts these errors in place of a request. It counts other errors as well as one.
REFUSAL = re.compile(r"(InferencePool)?ResourceExhausted|ServiceUnavailable")


@dataclass(frozen=True)
class Gateway:
    name: str
    model_label: str
    requests: str
    errors: str = ""


GATEWAYS = (
    # The Gateway API inference extension and llm-d. A version may report under two of these names.
    *(
        Gateway(
            "endpoint picker", "target_model_name", f"{name}_request_total", f"{name}_request_error_total"
        )
        for name in ("llm_d_epp", "inference_objective", "inference_model")
    ),
    Gateway("production-stack router", "model", "vllm:num_incoming_requests_total"),
)


@dataclass(frozen=True)
class GatewayCounters:
    gateway: Gateway
    passed: list[TimeSeries]
    refused: list[TimeSeries]


def find_gateways(
    read: Callable[[str], list[TimeSeries]], running: Sequence[TimeSeries]
) -> tuple[list[GatewayCounters], list[TimeSeries]]:
    """Returns the counters for the replicas' models, and the other fleets' replicas that they also count."""
    if not (served := {_served(each, engines.MODEL) for each in running if engines.MODEL in each.labels}):
        return [], []
    models, found = {model for model, *_ in served}, []
    for model_label in dict.fromkeys(each.model_label for each in GATEWAYS):
        alike = [each for each in GATEWAYS if each.model_label == model_label]
        names = filter(None, (name for each in alike for name in (each.requests, each.errors)))
        series = read(engines.selection(names, one_of(model_label, models)))
        series = [each for each in series if _served(each, model_label) in served]
        own = engines.grouped(_scraped_once(_scraped_once(series, "instance"), "pod"), NAME)
        for gateway in alike:
            errors = own.get(gateway.errors, [])
            refused = [each for each in errors if REFUSAL.fullmatch(each.labels.get("error_code", ""))]
            if passed := own.get(underscored(gateway.requests)):
                found.append(GatewayCounters(gateway, passed, refused))
    if not found:
        return [], []
    selected = set(map(engines.server_of, running))
    everyone = engines.without_repeats(
        read(engines.selection(engines.RUNNING, one_of(engines.MODEL, models)))
    )
    neighbours = (each for each in everyone if _served(each, engines.MODEL) in served)
    return found, [each for each in neighbours if engines.server_of(each) not in selected]


def _scraped_once(found: Sequence[TimeSeries], process_label: str) -> list[TimeSeries]:
    """Keeps the fullest of the scrapes that read a process at the same time."""
    processes = defaultdict[object, defaultdict[object, list[TimeSeries]]](lambda: defaultdict(list))
    for each in found:
        process = _served(each, process_label), each.labels.get(NAME)
        scrape = tuple(map(each.labels.get, SCRAPE)) if process_label in each.labels else ()
        processes[process][scrape].append(each)
    kept = []
    for scrapes in processes.values():
        spans: list[tuple[float, float]] = []
        for series in sorted(scrapes.values(), key=lambda series: -sum(len(each.times) for each in series)):
            first, last = min(each.times[0] for each in series), max(each.times[-1] for each in series)
            if all(last < since or until < first for since, until in spans):
                spans.append((first, last))
                kept += series
    return kept


def _served(series: TimeSeries, model_label: str) -> tuple[str, ...]:
    return tuple(series.labels.get(label, "") for label in (model_label, *PLACE))
