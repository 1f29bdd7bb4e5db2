import csv
import html
import io
import re
from datetime import timedelta
from urllib.parse import urljoin

import pytest
from django.test import Client
from django.utils import timezone

from fleetops.dashboards.charts.layout import draw
from fleetops.dashboards.charts.panels import Line, Panel, csv_response
from fleetops.dashboards.charts.window import MAX_STEPS, RANGES
from fleetops.fleets.decisions import decide
from fleetops.fleets.metrics import retention
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.sizing.traffic.store import store
from tests.support.dashboards import csv_rows
from tests.support.records import add_traffic
from tests.support.traffic import midnight, rates


def column(rows, name):
    return [float(row[name]) if row[name] else None for row in rows]


@pytest.mark.parametrize("span", RANGES)
def test_every_range_has_the_exact_totals_in_a_bounded_number_of_steps(dashboard, fleet, make_key, span):
    requests = sum(each.admitted for each in add_traffic(fleet, [make_key()], minutes=4))
    retention.expire()
    rows = csv_rows(dashboard.get(f"/dashboard/chat/tokens.csv?range={span}"))
    assert 20 < len(rows) <= MAX_STEPS + 1
    assert sum(filter(None, column(rows, "completion"))) == 20 * requests
    assert f"<b>{requests:,}</b> requests" in dashboard.get(f"/dashboard/chat/charts/?range={span}").text
    assert column(csv_rows(dashboard.get(f"/usage/keys.csv?range={span}")), "requests") == [requests]


def test_every_chart_has_a_download_on_the_same_time_axis(dashboard, fleet, make_key):
    replica = fleet.replicas.create()
    add_traffic(fleet, [make_key()], [replica.id], minutes=2)
    for page, count in (("", 8), ("usage/", 2), (f"replicas/{replica}/", 3)):
        root = f"/dashboard/chat/{page}"
        text = dashboard.get(root, {"range": "15m", "until": f"{timezone.now():%FT%TZ}"}).text
        links = re.findall(r'href="(?:/dashboard/chat/)?([^"]+)" aria-label="CSV of', text)
        tables = [csv_rows(dashboard.get(root + html.unescape(link))) for link in links]
        assert (len(tables), text.count("<figure"), len({rows[0]["from"] for rows in tables})) == (
            count,
            count,
            1,
        )
        assert text.count(">UTC </text>") == count
        assert all(any([*row.values()][1] for row in rows) for rows in tables)


def test_unmeasured_time_is_a_gap_in_the_download_and_in_the_line(dashboard, fleet):
    for minutes_ago in (40, 0):
        add_traffic(fleet, minutes=10, until=timezone.now() - timedelta(minutes=minutes_ago))
    values = column(csv_rows(dashboard.get("/dashboard/chat/utilization.csv")), "busy (% of capacity)")
    assert (values[15] > 0, set(values[23:48]), values[55] > 0) == (True, {None}, True)
    chart = dashboard.get("/dashboard/chat/charts/").text.split('id="chart-utilization"')[1]
    assert re.search('<path class="line-1" d="([^"]+)', chart)[1].count("M") == 2


@pytest.mark.parametrize("span", ["5m", "7d"])
def test_decisions_scalings_and_ejections_are_marked_and_explained(dashboard, admin, fleet, span):
    decide(admin, fleet, Proposal(1, "Why", ceiling=3))
    fleet.scalings.create(before=2, after=3, reason="Traffic fills it.", readings={})
    fleet.replicas.create().ejections.create(fleet=fleet, at=timezone.now(), reason="It hung.")
    add_traffic(fleet, minutes=1)
    page = dashboard.get(f"/dashboard/chat/charts/?range={span}").text
    for shown in ("Autoscaled from 1 to 3.", "Traffic fills it.", "It hung."):
        assert shown in page
    assert set(re.findall(r'class="mark (\w+)"', page)) == {"decision", "scaling", "ejection"}
    rows = csv_rows(dashboard.get(f"/dashboard/chat/replicas.csv?range={span}"))
    assert (rows[0]["floor (replicas)"], rows[-1]["floor (replicas)"], rows[-1]["ceiling (replicas)"]) == (
        "",
        "1",
        "3",
    )


@pytest.mark.parametrize(
    ("peak_s", "labels"),
    [
        (0.003, "0 s, 1 ms, 2 ms, 3 ms"),
        (2, "0 s, 500 ms, 1 s, 1.5 s, 2 s"),
        (100, "0 s, 25 s, 50 s, 75 s, 100 s"),
        (110, "0 s, 30 s, 1 min, 90 s, 2 min"),
        (700, "0 s, 5 min, 10 min, 15 min"),
        (10_000, "0 s, 1 h, 2 h, 3 h"),
    ],
)
def test_a_time_axis_has_round_labels(peak_s, labels):
    drawn = draw(Panel("latency", "Latency", "s", [Line("mean", [None, 0, peak_s])]))
    assert ", ".join(each.text for each in drawn.plot.y_labels) == labels


def test_an_observed_fleets_charts_come_from_its_imports(dashboard, make_observed):
    store(make_observed(), rates([2] * 24, 3600, midnight(2)))
    for span in ("7d", "1y"):
        rows = csv_rows(dashboard.get(f"/dashboard/seen/requests.csv?range={span}"))
        assert set(column(rows, "requests (requests a minute)")) == {None, 120}


@pytest.mark.parametrize(
    "query", ["range=4m", "range=2y", "range=%00", "range=1e99d", "until=noon", "until=0001-01-01T00:00%2B01"]
)
def test_a_bad_range_is_explained(dashboard, fleet, query):
    for path in (
        "/dashboard/chat/",
        "/dashboard/chat/tokens.csv",
        "/usage/",
        "/dashboard/chat/lesson/tokens/",
    ):
        response = dashboard.get(f"{path}?{query}")
        assert (response.status_code, "like" in response.text) == (400, True)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", 'a";=1', "a,=1", "a\n=1"])
def test_no_text_begins_a_formula_however_the_file_is_split(text):
    written = csv_response("name", [[text, -1.5]]).text.removesuffix(",-1.5\r\n")
    assert [
        cell for cell in re.split("[,;\t\n]", written) if cell.strip(' "').startswith(tuple("=+-@"))
    ] == []
    assert next(csv.reader(io.StringIO(written)))[0].replace("'", "") == text


def test_a_keys_label_stays_text_in_cells_and_headings(dashboard, fleet, make_key):
    add_traffic(fleet, [make_key("=cmd|calc")], minutes=1)
    assert csv_rows(dashboard.get("/usage/keys.csv"))[0]["label"] == "'=cmd|calc"
    assert [*csv_rows(dashboard.get("/dashboard/chat/usage/tokens.csv"))[0]][1].startswith("'=cmd|calc")


@pytest.mark.parametrize(("level", "unit"), [("lessons", "% of peak"), ("full", "requests a minute")])
def test_a_lesson_publishes_exactly_its_preview_and_only_what_the_level_allows(
    dashboard, make_fleet, level, unit
):
    add_traffic(fleet := make_fleet("chat", level=level), minutes=20)
    before, path = log.head().seq, dashboard.get("/dashboard/chat/lesson/requests/?range=1h").url
    assert (unit in dashboard.get(path).text, log.head().seq) == (True, before)
    written = {"title": "It swells", "text": "At noon."}
    preview = dashboard.post(path, written).text
    add_traffic(fleet, minutes=1, until=timezone.now() + timedelta(minutes=2))
    sealed = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', preview))
    public = Client().get(dashboard.post(path, written | sealed | {"publish": ""}).url).text
    assert log.head().body_digest == sealed["previewed"].split()[0]
    assert re.findall("<td[^<]*", public) == re.findall("<td[^<]*", preview) != []
    body = log.head().content
    assert {each["unit"] for each in body["figures"] + body["charts"]} == {unit}


@pytest.mark.parametrize(("page", "count"), [("", 8), ("usage/", 2), ("replicas/ab12/", 3)])
def test_every_chart_starts_a_lesson_that_names_no_key_or_replica(dashboard, fleet, make_key, page, count):
    add_traffic(fleet, [key := make_key("a customer")], [fleet.replicas.create(id="ab12").id], minutes=2)
    root = f"/dashboard/chat/{page}"
    links = re.findall(r'href="([^"]+)" aria-label="Write a lesson', dashboard.get(root).text)
    assert len(links) == count
    for link in links:
        page = dashboard.get(urljoin(root, link), follow=True).text
        preview = page.split("Preview, not yet published")[1].split('name="publish"')[0]
        assert ("<svg" in preview, re.search(f"{key}|customer|ab12", preview)) == (True, None)


def test_an_empty_chart_makes_no_lesson(dashboard, fleet):
    assert "Nothing was measured" in dashboard.get("/dashboard/chat/lesson/latency/", follow=True).text
