"""Reads the dashboards' pages, CSV downloads and /metrics."""

import csv
import io

from django.utils.html import strip_tags
from prometheus_client.parser import text_string_to_metric_families

from fleetops.fleets.snapshot import SiteSnapshot
from fleetops.fleets.status import FleetStatus


def fleet_status(fleet):
    site = SiteSnapshot([fleet], detailed=True)
    return FleetStatus(site, site.fleets[0])


def page_text(response):
    assert response.status_code == 200
    return " ".join(strip_tags(response.text.replace("><", "> <")).split())


def csv_rows(response):
    assert response["Content-Disposition"].startswith("attachment")
    return list(csv.DictReader(io.StringIO(response.text, newline="")))


def scrape_metrics(client):
    """Returns each sample's value, by its name and its label values in the order of the labels' names."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (
            each.name.removeprefix("fleetops_"),
            *(value for _, value in sorted(each.labels.items())),
        ): each.value
        for family in families
        for each in family.samples
    }
