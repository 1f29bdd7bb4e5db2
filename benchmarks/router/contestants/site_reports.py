"""Reads what a site reports of its fleet, as an operator would: /metrics, the dashboard and the record."""

import csv
import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import httpx2
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from benchmarks.fleet.site import Site, empty_site
from benchmarks.processes import PYTHON, environment
from benchmarks.report import ratio
from benchmarks.router.loopback import url_of
from benchmarks.router.upstreams.wire import MODEL

# The site stores its counts every five seconds, and signs a shape some seconds after its cycle.
COUNTED_WITHIN_S, SIGNED_WITHIN_S = 15, 90


class Point(NamedTuple):
    """A step of a chart, in Unix time."""

    begins: float
    ends: float
    value: float


@dataclass(frozen=True)
class Scrape:
    samples: list[Sample]

    def __call__(self, name: str, **labels: str) -> int:
        return round(self._sum(name, **labels))

    def mean(self, histogram: str) -> float | None:
        return ratio(self._sum(f"{histogram}_sum"), self._sum(f"{histogram}_count"))

    def _sum(self, name: str, **labels: str) -> float:
        """Sums the series of that name that have these labels."""
        named = (each for each in self.samples if each.name == f"fleetops_{name}")
        return sum(each.value for each in named if labels.items() <= each.labels.items())


@dataclass(frozen=True)
class Reports:
    site: Site
    keys: list[str]
    session: str
    metrics_key: str

    def scrape(self) -> Scrape:
        text = self._get("/metrics", {"Authorization": f"Bearer {self.metrics_key}"})
        return Scrape([each for family in text_string_to_metric_families(text) for each in family.samples])

    def await_ready(self, replicas: int) -> None:
        def are_ready() -> bool:
            time.sleep(0.5)
            return self.scrape()("replicas", state="ready") == replicas

        self.site.router.server.wait_until(are_ready)

    def scrape_after(self, requests: int) -> Scrape:
        """Waits until that many are counted, or should have been."""
        give_up_at = time.monotonic() + COUNTED_WITHIN_S
        while (scrape := self.scrape())("requests_total") < requests and time.monotonic() < give_up_at:
            time.sleep(1)
        return scrape

    def offered_ceiling(self) -> int | None:
        offer = re.search(r"Raise the ceiling to ([\d,]+)", self._page("", {"HX-Request": "true"}))
        return int(offer[1].replace(",", "")) if offer else None

    def charted_demand(self, replicas: int) -> list[Point]:
        """Returns the dashboard's demand in replicas, for a fleet that had `replicas` ready."""
        rows = list(csv.DictReader(self._page("demand.csv?range=15m", {}).splitlines()))
        times = [datetime.fromisoformat(row["from"]).timestamp() for row in rows]
        return [
            Point(begins, ends, replicas * float(row["demand (slots)"]) / float(row["ready (slots)"]))
            for row, begins, ends in zip(rows, times, times[1:], strict=False)
            if row["demand (slots)"] and float(row["ready (slots)"] or 0)
        ]

    def signed_demand(self, until: float) -> list[Point]:
        """Returns the demand in the published shapes, in replicas. Waits for the shape that has `until`."""
        give_up_at = until + SIGNED_WITHIN_S
        while time.time() < give_up_at and not any(each.ends >= until for each in self._signed_demand()):
            time.sleep(2)
        return sorted(self._signed_demand())

    def _signed_demand(self) -> Iterator[Point]:
        for entry in json.loads(self._get("/api/entries/?kind=shape", {}))["entries"]:
            body = json.loads(self._get(f"/api/entries/{entry['seq']}/", {}))["body"]
            begins, ends = (
                datetime.fromisoformat(body["window"][at]).timestamp() for at in ("from", "until")
            )
            for chart in body["charts"]:
                for series in chart["series"]:
                    if (chart["unit"], series["name"]) == ("replicas", "Demand"):
                        step_s = (ends - begins) / len(series["values"])
                        for index, value in enumerate(series["values"]):
                            if value is not None:
                                yield Point(begins + index * step_s, begins + (index + 1) * step_s, value)

    def _page(self, path: str, headers: dict[str, str]) -> str:
        return self._get(f"/dashboard/{MODEL}/{path}", headers | {"Cookie": f"sessionid={self.session}"})

    def _get(self, path: str, headers: dict[str, str]) -> str:
        url = url_of(self.site.router.port) + path
        # Loading certificates would take longer than the request, which needs none.
        response = httpx2.get(url, headers=headers, timeout=60, verify=False, trust_env=False)
        return response.raise_for_status().text


@contextmanager
def reporting_site(*fleet_flags: str, keys: int = 0) -> Iterator[Reports]:
    """Starts a site with one fleet, whose replicas may not be ready yet."""
    with empty_site() as site:
        site.run("fleet", "add", MODEL, *fleet_flags)
        command = [*PYTHON, "benchmarks.router.contestants.site_access", str(keys)]
        access = subprocess.check_output(command, env=environment(site.variables))
        yield Reports(site, **json.loads(access))
