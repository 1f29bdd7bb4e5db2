"""Tests a Prometheus connection once, so that the user who sets it up sees any error immediately."""

from collections.abc import Iterable

import numpy as np
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.sizing.models import Prometheus
from fleetops.sizing.prometheus import queries, vllm
from fleetops.sizing.prometheus.client import PrometheusClient, TimeSeries, matcher, open_client
from fleetops.sizing.prometheus.intervals import reads_vllm
from fleetops.sizing.prometheus.scrapes import MARGIN_S
from fleetops.sizing.traffic.trace import Gauge

LOOKBACK_S = 7 * 86400
NAMES_SHOWN = 8


def check_connection(source: Prometheus) -> tuple[list[str], int]:
    """Returns sentences on what the server has, and the number of vLLM replicas when any was last seen."""
    now = int(timezone.now().timestamp())
    with open_client(source.url, source.headers) as server:
        of_queries = [_try_query(server, kind, query, now) for kind, query in source.queries.items()]
        of_vllm, replicas = _try_vllm(server, source, now) if reads_vllm(source) else ([], 0)
    return of_vllm + of_queries, replicas


def _try_query(server: PrometheusClient, kind: str, query: str, now: int) -> str:
    # Try the last minutes first, then further back for a fleet that has scaled to zero.
    for step_s, steps in ((15, 20), (MARGIN_S, LOOKBACK_S // MARGIN_S)):
        values = queries.values_of(server, kind, query, now - step_s * np.arange(steps, -1.0, -1))
        if len(known := values[~np.isnan(values)]):
            unit = " a second" if kind == queries.REQUESTS else ""
            return f"The query for {kind} last gave {known[-1]:,.4g}{unit}."
    if kind == Gauge.COLD_START:
        return f"The query for {kind} has given nothing yet."
    raise Refusal(f"The --query for {kind} gives no figure in the last 7 days. Check its names and labels.")


def _try_vllm(server: PrometheusClient, source: Prometheus, now: int) -> tuple[list[str], int]:
    if not (running := _latest(server, source.selector, now)):
        if source.selector and (others := _latest(server, "", now)):
            labels = (label for label in ("namespace", "job", vllm.MODEL) if label in others[0].labels)
            available = "; ".join(_listed(label, vllm.grouped(others, label)) for label in labels)
            raise Refusal(f"No series of vLLM matches --selector {source.selector}. There are: {available}.")
        raise Refusal(
            f"Prometheus has no {vllm.RUNNING} from the last 7 days. Make it scrape vLLM. For another "
            "server, give --query EXPR for its requests a second, and no --selector."
        )
    models = vllm.grouped(running, vllm.MODEL)
    if len(models) > 1 and not vllm.names_models(source.selector):
        raise _ambiguous_selector("That would mix several models", source, vllm.MODEL, models)
    for instance, series in vllm.grouped(running, "instance").items():
        if instance and len(jobs := vllm.grouped(series, "job")) > 1:
            raise _ambiguous_selector(f"{instance} is scraped twice, so counts twice", source, "job", jobs)
    count = len(vllm.replicas_in(running))
    noun = "replica" if count == 1 else "replicas"
    sentences = [f"Prometheus has {count} {noun} of {', '.join(sorted(models)) or 'vLLM'}."]
    if len(namespaces := vllm.grouped(running, "namespace")) > 1:
        listed = _listed("namespace", namespaces)
        sentences.append(f"They count as one fleet, unless --selector chooses one of: {listed}.")
    return sentences, count


def _latest(server: PrometheusClient, selector: str, now: int) -> list[TimeSeries]:
    selected = vllm.selection(vllm.RUNNING, selector)
    tries = (selected, *(f"last_over_time({selected}[{span_s}s])" for span_s in (3600, 86400, LOOKBACK_S)))
    return next(filter(None, (server.query(query, now) for query in tries)), [])


def _ambiguous_selector(cause: str, source: Prometheus, label: str, values: Iterable[str]) -> Refusal:
    selector = ",".join(filter(None, (source.selector, matcher(label, min(values)))))
    return Refusal(f"{cause}: {_listed(label, values)}. Choose one, as in --selector '{selector}'.")


def _listed(label: str, values: Iterable[str]) -> str:
    matchers = [matcher(label, value) for value in sorted(values)]
    more = len(matchers) - NAMES_SHOWN
    return ", ".join(matchers[:NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
