"""Compares what a site with four web workers counts with what its clients saw."""

import csv
import io
import json
import random
import re
from bisect import bisect_left

import httpx2
import pytest

from serving.router.metrics.meter import BUCKET_BOUNDS_MS
from tests.support.stand_in import paced_command
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

REPLAYED, PROMPT_TOKENS = 300, 7
# `replay` first sends three requests for one token, to learn how the server counts.
WARM_UP_LENGTHS = [1, 1, 1]


def logged_in(site):
    client = httpx2.Client(base_url=site.url, trust_env=False, timeout=60)
    token = client.get("/login/").cookies["csrftoken"]
    client.post(
        "/login/", data={"username": "admin", "password": site.password, "csrfmiddlewaretoken": token}
    )
    return client


def bucket_of(milliseconds):
    return bisect_left(BUCKET_BOUNDS_MS, milliseconds)


def test_after_a_replay_the_counts_are_exact_and_the_percentiles_within_a_bucket(site):
    site.start("--no-demo", "--workers", "4")
    site.run("fleet", "add", "chat", "--command", paced_command(token_s=0.02), "--fixed", "2", "--slots", "6")
    site.settled(2, "chat")
    rng = random.Random(1)
    lengths = [rng.choice([10, 10, 10, 20, 60]) for _ in range(REPLAYED)]
    rows = (f"{1.7e9 + number // 50 * 1.5},20,{length}\n" for number, length in enumerate(lengths))
    (site.folder / "log.csv").write_text("time,prompt_tokens,output_tokens\n" + "".join(rows))
    seen = json.loads(site.run("replay", "chat", "log.csv", "--json"))
    assert seen["answered"] == REPLAYED

    client = logged_in(site)
    lengths += WARM_UP_LENGTHS
    wait_for(lambda: f"<b>{len(lengths)}</b> requests" in client.get("/dashboard/chat/charts/").text)
    totals = [len(lengths), len(lengths) * PROMPT_TOKENS, sum(lengths)]
    for span in ("5m", "1h", "1y"):
        [key] = csv.DictReader(io.StringIO(client.get("/usage/keys.csv", params={"range": span}).text))
        assert [int(key[name]) for name in ("requests", "prompt tokens", "completion tokens")] == totals
        page = client.get("/dashboard/chat/charts/", params={"range": span}).text
        for chart, name in (
            ("queue-time", "queue_s"),
            ("first-token", "first_token_s"),
            ("latency", "latency_s"),
        ):
            legend = page.split(f'id="chart-{chart}"')[1].split("</figcaption>")[0]
            shown = re.findall(r"(p50|p99) <b[^>]*>([\d.]+) (m?s)", legend)
            assert len(shown) == 2
            for percentile, number, unit in shown:
                ours = bucket_of(float(number) * (1000 if unit == "s" else 1))
                assert abs(ours - bucket_of(seen[name][percentile.replace("p50", "median")] * 1000)) <= 1, (
                    chart,
                    percentile,
                )

    key = site.run("key", "create", "admin", "--scope", "metrics").strip()
    counted = r'^fleetops_(?:requests_total.*"answered"|\w+_tokens_total).* (\S+)$'
    for _ in range(20):
        scrape = client.get(
            "/metrics", headers={"Authorization": f"Bearer {key}", "Connection": "close"}
        ).text
        assert [*map(float, re.findall(counted, scrape, re.MULTILINE))] == totals
    assert json.loads(site.run("key", "list", "--json"))["keys"][-1]["last_used"]
