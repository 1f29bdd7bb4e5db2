"""Reading the dashboards as their users do."""

import csv
import io

from django.utils.html import strip_tags
from prometheus_client.parser import text_string_to_metric_families


def words_of(response):
    assert response.status_code == 200
    return " ".join(strip_tags(response.text.replace("><", "> <")).split())


def table(response):
    assert response["Content-Disposition"].startswith("attachment")
    return list(csv.DictReader(io.StringIO(response.text, newline="")))


def scraped(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {
        (
            each.name.removeprefix("fleetops_"),
            *(value for _, value in sorted(each.labels.items())),
        ): each.value
        for family in families
        for each in family.samples
    }
