"""A client for Prometheus's HTTP API."""

import json
import logging
import math
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import msgspec
import numpy as np

from fleetops.errors import Refusal
from fleetops.sizing.traffic.trace import Floats

# At INFO, httpx2 would log the server's address.
logging.getLogger("httpx2").setLevel(logging.WARNING)

TIMEOUT = httpx2.Timeout(20, connect=5)
# The limit for all the queries of one poll.
POLL_TIMEOUT_S = 60
MAX_RESPONSE_BYTES = 128 * 2**20
# Prometheus refuses more than 11,000 points in a series.
MAX_POINTS = 10_000
# Larger samples are dropped like NaN, since their sums would overflow.
MAX_VALUE = 1e30
# A warning that begins so is about the query. Any other says that a source of data failed.
QUERY_ANNOTATIONS = ("PromQL info", "PromQL warning")
NAME = "__name__"
# The labels that tell apart two Prometheus servers that scrape the same targets.
HA_LABELS = ("prometheus_replica", "__replica__")
UNTRUSTED = "Prometheus's certificate is not trusted. Set SSL_CERT_FILE to its CA's file, also for `up`."
CREDENTIAL_FLAGS = "--prometheus-token-file, --prometheus-basic-file or --prometheus-header-file"


class PrometheusError(Refusal):
    """A failed query. Store or log only `summary`: the details can reveal an address, label or query."""

    def __init__(self, summary: str, details: str = "") -> None:
        super().__init__(f"{summary} {details}".strip())
        self.summary = summary


@dataclass(frozen=True)
class TimeSeries:
    labels: dict[str, str]
    times: Floats
    values: Floats


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


class _Data(msgspec.Struct):
    result: list[_Series]


class _Response(msgspec.Struct):
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    # From VictoriaMetrics.
    is_partial: bool = msgspec.field(default=False, name="isPartial")


class PrometheusClient:
    def __init__(self, client: httpx2.Client, url: str, headers: Mapping[str, str]) -> None:
        self._client, self._url, self._headers = client, url, headers
        self._deadline = time.monotonic() + POLL_TIMEOUT_S

    def query(self, query: str, moment: float) -> list[TimeSeries]:
        """For engines' and Kubernetes' metrics. They have no `replica` label, so that too marks a copy."""
        return _deduplicated(self._request("query", query=query, time=str(moment)), (*HA_LABELS, "replica"))

    def scraped(self, selection: str, since: float, until: float) -> list[TimeSeries]:
        """Returns the raw samples, each with the time of its scrape."""
        return self.query(f"{selection}[{math.ceil(until - since)}s]", until)

    def query_range(self, query: str, since: float, until: float, step_s: float) -> list[TimeSeries]:
        found = self._request("query_range", query=query, start=str(since), end=str(until), step=str(step_s))
        return _deduplicated(found, HA_LABELS)

    def _request(self, endpoint: str, **form: str) -> list[TimeSeries]:
        try:
            with self._client.stream("POST", f"{self._url}/api/v1/{endpoint}", data=form) as response:
                self._check(response)
                content = self._read(response)
        except httpx2.TimeoutException:
            raise PrometheusError("Prometheus timed out.", f"Check {self._url}.") from None
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            summary = UNTRUSTED if "CERTIFICATE" in str(error) else "Prometheus cannot be reached."
            raise PrometheusError(
                summary, f"Check --prometheus {self._url}: {self._sanitize(str(error))}."
            ) from None
        try:
            answer = msgspec.json.decode(content, type=_Response)
            if answer.data and response.is_success:
                self._require_complete(answer)
                return [each for each in map(_to_time_series, answer.data.result) if len(each.times)]
        except (ValueError, RecursionError):
            answer = _Response()
        if answer.error:
            summary = f"Prometheus refused a query ({response.status_code})."
            raise PrometheusError(summary, f"For `{form['query']}` it says: {self._sanitize(answer.error)}")
        raise PrometheusError(
            f"The server answered {response.status_code}, and not as Prometheus does.",
            f"Check --prometheus {self._url}: it is the part before /api/v1/query.",
        )

    def _check(self, response: httpx2.Response) -> None:
        if (status := response.status_code) in (401, 403):
            cause = "refused the credentials" if self._headers else "requires credentials"
            raise PrometheusError(f"Prometheus {cause} ({status}). Give them with {CREDENTIAL_FLAGS}.")
        if response.has_redirect_location:
            target = self._sanitize(response.headers["Location"].split("?")[0].split("/api/v1/")[0])
            raise PrometheusError(
                f"Prometheus answered with a redirect ({status}), which is not followed.",
                f"If {target} is Prometheus, give that to --prometheus; if it is a login page, "
                f"use {CREDENTIAL_FLAGS}.",
            )

    def _require_complete(self, answer: _Response) -> None:
        failures = [each for each in answer.warnings or () if not each.startswith(QUERY_ANNOTATIONS)]
        if failures or answer.is_partial:
            details = f"It says: {self._sanitize(failures[0])}" if failures else ""
            raise PrometheusError(
                "Prometheus gave only a part of its data, because a source of it failed.", details
            )

    def _read(self, response: httpx2.Response) -> bytearray:
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > MAX_RESPONSE_BYTES or time.monotonic() > self._deadline:
                raise PrometheusError(
                    f"Prometheus's response is over {MAX_RESPONSE_BYTES // 2**20} MiB, or too slow. "
                    "Narrow --selector or --query."
                )
        return content

    def _sanitize(self, text: str) -> str:
        for value in self._headers.values():
            if len(secret := value.split()[-1]) > 3:
                text = text.replace(secret, "…")
        return "".join(filter(str.isprintable, text))[:300]


@contextmanager
def open_client(url: str, headers: Mapping[str, str]) -> Iterator[PrometheusClient]:
    try:
        # Redirects are not followed, so that the credentials reach no other server.
        client = httpx2.Client(headers=dict(headers), timeout=TIMEOUT, follow_redirects=False)
    except OSError:
        raise PrometheusError("The certificates that SSL_CERT_FILE names cannot be read.") from None
    with client:
        yield PrometheusClient(client, url, headers)


def matcher(label: str, value: str, operator: str = "=") -> str:
    return f"{label}{operator}{json.dumps(value, ensure_ascii=False)}"


def one_of(label: str, values: Iterable[str]) -> str:
    return matcher(label, "|".join(map(re.escape, sorted(values))), "=~")


def underscored(metric: str) -> str:
    return metric.replace(":", "_")


def _to_time_series(series: _Series) -> TimeSeries:
    points = [series.value] if series.value else series.values
    times = np.fromiter((moment for moment, _ in points), float, len(points))
    values = np.fromiter((float(value) for _, value in points), float, len(points))
    usable = (abs(values) < MAX_VALUE) & (abs(times) < MAX_VALUE)
    times, firsts = np.unique(times[usable], return_index=True)
    # Both spellings of a name are one series.
    labels = {key: underscored(value) if key == NAME else value for key, value in series.metric.items()}
    return TimeSeries(labels, times, values[usable][firsts])


def _deduplicated(found: Sequence[TimeSeries], ha_labels: Sequence[str]) -> list[TimeSeries]:
    """Merges the copies of a series that the servers of a high-availability pair have scraped."""
    copies = defaultdict(list)
    for each in found:
        copies[frozenset(item for item in each.labels.items() if item[0] not in ha_labels)].append(each)
    return [_merged(dict(labels), series) for labels, series in copies.items()]


def _merged(labels: dict[str, str], copies: Sequence[TimeSeries]) -> TimeSeries:
    """Takes the fullest copy, and from the others only what it lacks.

    With all the samples, a small difference between the servers' clocks would look like a counter's reset.
    """
    fullest, *others = sorted(copies, key=lambda each: -len(each.times))
    times, values = fullest.times, fullest.values
    for other in others:
        margin_s = 0.75 * np.median(np.diff(fullest.times)) if len(fullest.times) > 1 else math.inf
        first_near = np.searchsorted(times, other.times - margin_s)
        lacking = first_near == np.searchsorted(times, other.times + margin_s, "right")
        order = np.argsort(times := np.append(times, other.times[lacking]))
        times, values = times[order], np.append(values, other.values[lacking])[order]
    return TimeSeries(labels, times, values)
