"""Compares every page, download and counter with what the clients of a real router saw."""

from collections import Counter
from datetime import timedelta

import pytest
from django.utils import timezone

from fleetops.access.models import Scope
from fleetops.fleets.lifecycle import remove_fleet
from fleetops.fleets.metrics import retention, unrouted
from fleetops.fleets.metrics.key_usage import pack
from fleetops.fleets.metrics.rollups import roll_up
from fleetops.fleets.metrics.samples import take_samples
from fleetops.fleets.models import Sample
from fleetops.fleets.status import recent_traffic
from serving.protocol import routing_table
from serving.router.metrics.meter import KeyUsage
from tests.support.dashboards import csv_rows, page_text, scrape_metrics
from tests.support.http import CLIENT
from tests.support.records import add_keys, add_traffic
from tests.support.waiting import wait_for

FLEET_OUTCOMES = {
    "answered": 4,
    "key limit": 2,
    "bad request": 2,
    "queue full": 1,
    "queue timeout": 1,
    "no healthy replica": 1,
    "replica failed": 1,
    "hung up": 1,
}
UNROUTED_OUTCOMES = {"invalid_api_key": 1, "model_not_found": 1, "unknown_url": 1, "bad_request": 1}


def sums(rows, names):
    return {name: sum(int(row[name] or 0) for row in rows) for name in names}


@pytest.mark.slow
def test_a_known_mix_of_requests_adds_up_everywhere(
    dashboard, fleet, router, set_routing_table, stand_in, redis, keys
):
    set_routing_table(stand_in())
    sent = [router.post(key, max_tokens=2) for key in ["good"] * 3 + ["limited"] * 3]
    sent += [router.post(messages=[]), router.post(stream="yes")]
    sent += [router.post("unknown"), router.post(model="none"), router.post(path="/none")]
    sent += [
        CLIENT.post(f"{router.url}/v1/completions", content="{", headers={"Authorization": "Bearer good"})
    ]
    for rules in ({"queue_limit": 0}, {"max_wait_s": 0.1}, {"down": True}):
        set_routing_table(**rules)
        sent.append(router.post())
    set_routing_table(stand_in(status=500))
    sent.append(router.post())
    set_routing_table()
    leaving = router.send_only()
    wait_for(lambda: routing_table.queued(redis, fleet.id))
    leaving.close()
    wait_for(lambda: not routing_table.queued(redis, fleet.id))
    router.stop()
    take_samples(redis)
    assert Counter(each.status_code for each in sent) == {
        200: 4,
        400: 3,
        401: 1,
        404: 2,
        429: 3,
        502: 1,
        503: 2,
    }

    listed = (
        "13 requests: 4 answered, 2 bad request, 2 key limit, 1 hung up, 1 no healthy replica, "
        "1 queue full, 1 queue timeout, 1 replica failed."
    )
    for path in ("/dashboard/chat/", "/dashboard/chat/usage/"):
        assert listed in page_text(dashboard.get(path))
    assert "Errors 4 of 13 in the last 5 min" in page_text(dashboard.get("/dashboard/chat/"))
    assert f"{len(sent) + 1} requests: 4 answered, 3 bad request," in page_text(dashboard.get("/usage/"))
    assert recent_traffic(fleet, 900)["requests"] == 13
    expected = FLEET_OUTCOMES | {"requests": 13, "errors": 4, "client errors": 5}
    for span in ("5m", "24h", "1y"):
        assert (
            sums(csv_rows(dashboard.get(f"/dashboard/chat/requests.csv?range={span}")), expected) == expected
        )
        rows = csv_rows(dashboard.get(f"/usage/keys.csv?range={span}"))
        assert {(row["fleet"], row["label"]): int(row["requests"]) for row in rows} == {
            ("chat", "good"): 10,
            ("chat", "limited"): 3,
            ("", "good"): 3,
            ("", ""): 1,
        }
        for row in rows:
            outcomes = ["refused by its limits", *[*row][[*row].index("answered") :]]
            assert sum(int(row[name]) for name in outcomes) == int(row["requests"])
    by_key = {f"good {keys['good']}": 10, f"limited {keys['limited']}": 3, "other keys": 0}
    assert sums(csv_rows(dashboard.get("/dashboard/chat/usage/requests.csv")), by_key) == by_key

    figures = scrape_metrics(dashboard)
    assert sum(count for name, count in figures.items() if name[0] == "requests_total") == 13
    for cause, count in FLEET_OUTCOMES.items():
        if cause != "answered":
            assert figures["unanswered_requests_total", cause.replace(" ", "_"), "chat"] == count
    refused = {name[1]: count for name, count in figures.items() if name[0] == "unrouted_requests_total"}
    assert +Counter(refused) == UNROUTED_OUTCOMES


def test_the_download_of_a_chart_of_keys_counts_those_that_are_not_drawn(dashboard, fleet, make_key):
    each = sum(sample.admitted for sample in add_traffic(fleet, [make_key() for _ in range(5)], minutes=1))
    rows = csv_rows(dashboard.get("/dashboard/chat/usage/requests.csv"))
    assert sums(rows, ["other keys"]) == {"other keys": 2 * each}


def test_a_removed_fleet_keeps_its_usage_also_when_its_name_is_taken(
    dashboard, admin, fleet, make_fleet, make_key
):
    key = make_key()
    sent = sum(each.admitted for each in add_traffic(fleet, [key], minutes=1))
    remove_fleet(admin, fleet, "Done.")
    for path in ("/usage/", "/dashboard/chat/usage/"):
        words = page_text(dashboard.get(path))
        assert (f"{sent} requests" in words, "removed" in words, "Throttle" in words) == (True, True, False)
    assert scrape_metrics(dashboard)["requests_total", "chat", "answered"] == sent
    add_traffic(make_fleet("chat"), [key], minutes=1)
    rows = csv_rows(dashboard.get("/usage/keys.csv"))
    assert {(int(row["requests"]), bool(row["fleet removed at"])) for row in rows} == {
        (sent, True),
        (sent, False),
    }
    assert dashboard.get("/usage/").text.count('href="/dashboard/chat/usage/') == 1
    assert scrape_metrics(dashboard)["requests_total", "chat", "answered"] == 2 * sent


def test_requests_with_no_fleet_outlast_the_samples_and_need_metrics_on_every_fleet(
    client, admin, fleet, make_user, make_key
):
    unrouted.add(
        timezone.now() - timedelta(days=100), {make_key("a secret"): KeyUsage(7, errors={"hung_up": 7})}
    )
    retention.expire()
    for user, is_shown in ((admin, True), (make_user("maria", Scope.METRICS, fleet), False)):
        client.force_login(user)
        assert ("a secret" in client.get("/usage/?range=1y").text) == is_shown
        assert scrape_metrics(client).get(("unrouted_requests_total", "hung_up")) == (7 if is_shown else None)


def test_counts_with_no_outcomes_by_key_are_not_called_answered_or_failed(dashboard, fleet, make_key):
    at, counted = timezone.now(), pack({make_key(): KeyUsage(requests=5, limited=2)})
    Sample.objects.create(
        fleet=fleet, started_at=at, ended_at=at, busy_slot_s=0, ready_slot_s=0, queue_times={}, by_key=counted
    )
    roll_up()
    assert "7 requests: 5 outcome not stored, 2 key limit." in page_text(dashboard.get("/usage/"))


def test_keys_beyond_the_table_count_in_the_totals_and_the_csvs(dashboard, fleet):
    at, ids = timezone.now() - timedelta(minutes=2), [key.id for key in add_keys(120)]
    counted = pack({id_: KeyUsage(n, slot_s=n, answered=n) for n, id_ in enumerate(ids, 1)})
    times = {"started_at": at - timedelta(seconds=5), "ended_at": at}
    Sample.objects.create(fleet=fleet, **times, busy_slot_s=0, ready_slot_s=0, queue_times={}, by_key=counted)
    roll_up()
    page = dashboard.get("/dashboard/chat/usage/")
    assert [id_ in page.text for id_ in ids] == [False] * 20 + [True] * 100
    assert "7,260 answered" in page_text(page)
    assert "The CSV has 20 more rows." in page.text
    assert len(csv_rows(dashboard.get("/usage/keys.csv"))) == 120
    by_key = {f"user0119 {ids[119]}": 120, "other keys": 7260 - 120 - 119 - 118}
    assert sums(csv_rows(dashboard.get("/dashboard/chat/usage/requests.csv")), by_key) == by_key
