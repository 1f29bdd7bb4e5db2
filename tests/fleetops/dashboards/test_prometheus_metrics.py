import re
import shutil
import subprocess
from pathlib import Path

import pytest
from django.utils import timezone

from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.fleets.models import Alert, Node
from tests.support.dashboards import scrape_metrics
from tests.support.engine_stats import serving_pages
from tests.support.prometheus import PrometheusServer
from tests.support.records import add_traffic
from tests.support.waiting import wait_for

DEPLOY = Path(__file__).parents[3] / "deploy/prometheus"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


@pytest.fixture
def requests(fleet, make_key, send_heartbeats):
    send_heartbeats({fleet.id: 5})
    replicas = [fleet.replicas.create(state=state).id for state in ("ready", "ejected")]
    return sum(each.admitted for each in add_traffic(fleet, [make_key()], replicas, minutes=1))


def test_it_has_the_fleets_state_and_its_exact_totals(dashboard, fleet, requests):
    fleet.replicas.create(state="stopped", failed=True, stopped_at=timezone.now())
    figures = scrape_metrics(dashboard)
    expected = {
        ("control_loop_up",): 1,
        ("node_state", "local", "ready"): 1,
        ("replicas", "chat", "ejected"): 1,
        ("needed_replicas", "chat"): 5,
        ("recently_failed_replicas", "chat"): 1,
        ("requests_total", "chat", "answered"): requests,
        ("completion_tokens_total", "chat"): 20 * requests,
        ("queue_time_seconds_bucket", "chat", "0.2"): requests - 24,
        ("queue_time_seconds_bucket", "chat", "0.3"): requests,
    }
    assert {name: figures[name] for name in expected} == expected


def test_more_replicas_and_keys_add_no_series(dashboard, fleet, requests, make_key):
    before = scrape_metrics(dashboard).keys()
    add_traffic(fleet, [make_key(), make_key()], [fleet.replicas.create().id for _ in range(5)], minutes=1)
    assert scrape_metrics(dashboard).keys() == before


def test_a_user_with_one_fleet_sees_no_other_and_no_node(client, fleet, make_fleet, make_user, requests):
    make_fleet("other")
    client.force_login(make_user("maria", Scope.METRICS, fleet))
    assert not {"other", "local"} & {label for name in scrape_metrics(client) for label in name}


def test_without_redis_it_says_so_and_leaves_out_what_is_not_known(dashboard, fleet):
    figures = scrape_metrics(dashboard)
    assert (figures["redis_up",], figures["control_loop_up",], figures["floor_replicas", "chat"]) == (0, 0, 2)
    assert ("queued_requests", "chat") not in figures


@needs_prometheus
@pytest.mark.any_database
def test_promtool_accepts_it_and_the_rules_which_use_only_its_names(dashboard, requests, make_observed):
    make_observed()
    text = dashboard.get("/metrics").text
    for words in (["check", "metrics"], ["test", "rules", "alerts.test.yml"]):
        done = subprocess.run(["promtool", *words], input=text, cwd=DEPLOY, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    for used in re.findall(r'fleetops_\w+|\w+="\w+"', (DEPLOY / "alerts.yml").read_text()):
        assert re.search(rf"{used}[ {{,}}]", text), used


@pytest.fixture
def engines(fleet):
    with serving_pages() as first, serving_pages() as second:
        for running, server in enumerate((first, second), 1):
            server.pages["/metrics"] = f"vllm:num_requests_running {running}\n"
            fleet.replicas.create(id=f"a{running}", state="ready", url=server.url, key="its-own")
        yield


@pytest.mark.slow
@needs_prometheus
@pytest.mark.any_database
@pytest.mark.usefixtures("engines")
def test_a_real_prometheus_scrapes_it_and_the_engines_and_alerts(served, admin, fleet, requests, tmp_path):
    fleet.alert(Alert.CEILING, "It is full.")
    Node.objects.create(name="far", lost=True)
    (tmp_path / "fleetops.key").write_text(create_key(admin, admin, [Scope.METRICS]) + "\n")
    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    config = (DEPLOY / "prometheus.yml").read_text().replace("127.0.0.1:8000", served.removeprefix("http://"))
    prometheus = PrometheusServer(tmp_path, config.replace("15s", "1s") + "global: {evaluation_interval: 1s}")
    prometheus.start()
    try:
        [(_, answered)] = wait_for(lambda: prometheus.query('fleetops_requests_total{outcome="answered"}'))
        assert answered == requests
        for name, link in (("TargetMissedAtCeiling", "/dashboard/chat/"), ("NodeLost", "/dashboard/")):
            [(labels, _)] = wait_for(
                lambda name=name: prometheus.query(f'ALERTS{{alertname="Fleetops{name}"}}')
            )
            assert labels["dashboard"] == served + link
        wait_for(lambda: len(prometheus.query("vllm:num_requests_running")) == 2)
        running = prometheus.query("sum by (fleet, replica, instance) (vllm:num_requests_running)")
        assert {tuple(sorted(labels.values())): value for labels, value in running} == {
            ("a1", "a1", "chat"): 1,
            ("a2", "a2", "chat"): 2,
        }
    finally:
        prometheus.stop()
