"""What limits each replica, and what its engine reports: on the pages, in `status` and in /metrics."""

import json
from datetime import timedelta

import msgspec
import pytest
from django.utils import timezone

from fleetops.cli.tables import replica_rows
from fleetops.dashboards.alerts import all_alerts
from fleetops.dashboards.charts.fleet_charts import FleetCharts
from fleetops.dashboards.charts.window import Window
from fleetops.dashboards.views.lessons import publishable
from fleetops.fleets.metrics.rollups import roll_up
from fleetops.fleets.models import Sample
from fleetops.fleets.snapshot import SiteSnapshot
from serving.protocol import redis_keys
from serving.protocol.capacity import Capacity, Limit
from serving.protocol.messages import ReplicaReport
from serving.router.metrics.meter import RequestCounts
from tests.support.commands import run
from tests.support.dashboards import csv_rows, page_text, scrape_metrics

ROOT = "/dashboard/chat/"
FULL = Capacity(
    slots=2,
    limit=Limit.KV_CACHE,
    engine="vLLM",
    waiting=6,
    waited_s=31,
    kv_tokens=1408,
    kv_usage=0.9,
    cached_share=0.25,
)
REPORTED = {
    "kv_used_s": 4,
    "kv_measured_s": 5,
    "cache_queried_tokens": 1000,
    "cached_tokens": 400,
    "preemptions": 3,
    "queue_s": 40,
    "engine_queue_s": 30,
}


def add_sample(fleet, age_s=1, **fields):
    """Five seconds of the replica aa, which was half busy."""
    counts = RequestCounts(busy_slot_s=5, ready_slot_s=10, queue_times={"1": 9}, **fields)
    at = timezone.now() - timedelta(seconds=age_s)
    Sample.objects.create(
        fleet=fleet,
        started_at=at - timedelta(seconds=5),
        ended_at=at,
        by_replica={"aa": msgspec.to_builtins(counts)},
        **msgspec.structs.asdict(counts),
    )
    roll_up()


@pytest.fixture
def report(fleet, redis, send_heartbeats):
    """The replica aa has been given 7 requests. The replica bb reports nothing, and has 3."""
    fleet.replicas.create(id="aa", state="ready", slots=2, limit=Limit.KV_CACHE)
    fleet.replicas.create(id="bb", state="ready", slots=16, limit=Limit.UNKNOWN)
    redis.hset(redis_keys.COUNTS, mapping={"held aa": 7, "held bb": 3})

    def send(capacity):
        capacities = {"aa": capacity, "bb": Capacity(slots=16, limit=Limit.UNKNOWN)}
        send_heartbeats(replicas={name: ReplicaReport(capacity=each) for name, each in capacities.items()})

    send(FULL)
    return send


def test_requests_that_wait_inside_an_engine_are_queued_everywhere(dashboard, fleet, redis, report):
    [alert] = [each for each in all_alerts(SiteSnapshot([fleet])) if each.fleet]
    assert (alert.urgent, "queued for 31.0 s" in alert.problem) == (True, True)
    assert "The queue's length is 6, all inside the engines." in alert.response
    redis.hset(redis_keys.COUNTS, f"queued {fleet.id}", 2)
    text = page_text(dashboard.get(ROOT))
    assert "In flight 4 Queued 8 6 of them inside engines" in text
    assert "The queue's length is 2. Inside the engines, 6 more wait." in text.replace("&#x27;", "'")
    assert "4 / 8" in page_text(dashboard.get("/dashboard/"))
    [status], figures = json.loads(run("status"))["fleets"], scrape_metrics(dashboard)
    assert [status[name] for name in ("in_flight", "queued", "queued_in_engines")] == [4, 8, 6]
    assert [figures[f"{name}_requests", "chat"] for name in ("in_flight", "queued", "engine_queued")] == [
        4,
        8,
        6,
    ]


def test_an_old_report_shows_no_more_waiting_than_the_replica_has(fleet, redis, report):
    redis.hset(redis_keys.COUNTS, "held aa", 0)
    [state] = SiteSnapshot([fleet]).fleets
    assert (state.in_flight, state.queued, state.longest_wait_s) == (3, 0, 0)


def test_each_replica_shows_its_limit_and_its_engines_figures(dashboard, fleet, report):
    text = page_text(dashboard.get(ROOT))
    assert "aa ready 1 of 2 6 waiting KV cache 90% 25%" in text
    assert "bb ready 3 of at most 16 not known \N{EN DASH} \N{EN DASH}" in text
    assert "Its slots are only an upper bound, so utilization is a lower bound." in text
    full, silent = (page_text(dashboard.get(f"{ROOT}replicas/{name}/")) for name in ("aa", "bb"))
    for words in ("Waiting inside 6 the oldest for 31 s", "KV cache in use 90%", "1,408 tokens", "(vLLM)"):
        assert words in full
    assert ("KV cache" in silent, "it reports no figures" in silent) == (False, True)
    assert [row[4:9] for row in replica_rows(SiteSnapshot([fleet]).fleets[0].loads)[1:]] == [
        ("1 (+6 waiting)", "2", "KV cache", "90%", "25%"),
        (3, "at most 16", "not known", None, None),
    ]
    names = ("limit", "waiting", "metrics_from", "kv_tokens", "kv_usage", "cached_share")
    assert [
        [each[name] for name in names] for each in json.loads(run("status"))["fleets"][0]["replicas"]
    ] == [
        ["kv-cache", 6, "vLLM", 1408, 0.9, 0.25],
        ["unknown", 0, None, None, None, None],
    ]
    figures = scrape_metrics(dashboard)
    assert [figures["ready_slots", "chat", limit] for limit in ("kv-cache", "unknown", "setting")] == [
        2,
        16,
        0,
    ]
    assert figures["kv_cache_usage_ratio", "chat"] == 0.9


def test_what_no_engine_reports_is_left_out_and_not_shown_as_zero(dashboard, fleet, report):
    report(None)
    add_sample(fleet)
    fleet.replicas.update(limit=Limit.SETTING)
    for page in (ROOT, f"{ROOT}replicas/aa/"):
        text = page_text(dashboard.get(page)).lower()
        assert not any(word in text for word in ("kv cache", "hits", "preemption", "inside"))
    assert not [name for name, *_ in scrape_metrics(dashboard) if "cache" in name or "preempt" in name]
    recent = json.loads(run("status"))["fleets"][0]["recent"][0]
    assert [recent[name] for name in ("kv_usage", "cached_share", "preemptions")] == [None] * 3


@pytest.mark.parametrize("page", [ROOT, f"{ROOT}replicas/aa/"])
def test_the_charts_have_the_engines_history(dashboard, fleet, report, page):
    add_sample(fleet, **REPORTED)
    add_sample(fleet, age_s=300)
    for chart, column, expected in (
        ("kv-cache", "in use (%)", ["80"]),
        ("prefix-cache", "share of prompt tokens (%)", ["40"]),
        ("prefix-cache", "tokens found", ["400"]),
        ("engine-queue", "share of queue time (%)", ["75"]),
        ("preemptions", "preemptions", ["0", "3"]),
    ):
        rows = csv_rows(dashboard.get(f"{page}{chart}.csv?range=15m"))
        assert [row[column] for row in rows if row[column]] == expected
    figures = scrape_metrics(dashboard)
    names = ("prefix_cache_hit_tokens", "preemptions", "engine_queue_seconds", "kv_cache_used_seconds")
    assert [figures[f"{name}_total", "chat"] for name in names] == [400, 3, 30, 4]


def test_utilization_against_an_unknown_limit_is_named_a_bound_even_in_a_lesson(dashboard, fleet, report):
    add_sample(fleet, assumed_slot_s=10)
    window = Window.from_query({"range": "15m"}, max_steps=50)
    [panel] = [each for each in FleetCharts(fleet, window).panels if each.key == "utilization"]
    published = publishable(panel, window, "full")
    assert [("at least" in each["name"], each["value"]) for each in published["figures"]] == [(True, 50)] * 2
    assert json.loads(run("status"))["fleets"][0]["recent"][0]["utilization_is_lower_bound"]
    add_sample(fleet, age_s=300)
    for chart, columns in (
        ("utilization", ("busy (% of capacity)", "busy, at least (% of capacity)")),
        ("demand", ("ready (slots)", "ready, at most (slots)")),
    ):
        rows = csv_rows(dashboard.get(f"{ROOT}{chart}.csv?range=15m"))
        filled = [[bool(row[name]) for name in columns] for row in rows]
        assert [each for each in filled if any(each)] == [[True, False], [False, True]]


def test_callers_who_gave_up_are_failures_and_those_who_hung_up_are_not(dashboard, fleet, report):
    add_sample(fleet, errors={"gave_up": 5, "hung_up": 2}, latencies={"1": 2}, client_retries=4)
    text = page_text(dashboard.get(ROOT))
    assert "Errors 5 of 9 in the last 5 min; 5 gave up waiting" in text
    assert "5 of 9 requests failed in the last five minutes: 5 gave up waiting." in text
    assert "4 retries by clients" in text
    figures = scrape_metrics(dashboard)
    assert [figures["requests_total", "chat", outcome] for outcome in ("failed", "hung_up")] == [5, 2]
    assert figures["unanswered_requests_total", "gave_up", "chat"] == 5
