"""A launched engine's own /metrics, through the site."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from django.http import HttpResponse
from django.test import Client
from django.utils import timezone

from fleetops.access import availability
from fleetops.access.keys import create_key
from fleetops.access.models import Scope
from fleetops.dashboards import engine_metrics
from tests.support.engine_stats import serving_pages

KEY = "the-replicas-own-key"
PAGE = "/metrics/replicas/ab12"


@pytest.fixture
def engine(fleet):
    with serving_pages() as server:
        server.pages["/metrics"] = "vllm:num_requests_running 3\n"
        fleet.replicas.create(id="ab12", state="ready", runtime="command", url=server.url, key=KEY)
        yield server


def test_the_engine_gets_its_own_key_and_the_caller_never_does(admin, engine):
    engine.pages["/metrics"] += f'flags{{api_key="{KEY}"}} 1\n'
    headers = {"Authorization": f"Bearer {create_key(admin, admin, [Scope.METRICS])}", "Cookie": "a=b"}
    response = Client().get(PAGE + "?name[]=other", headers=headers)
    assert response.text == 'vllm:num_requests_running 3\nflags{api_key="[redacted]"} 1\n'
    assert response["Content-Type"].startswith("text/plain; version=0.0.4")
    assert (engine.last_headers["Authorization"], engine.last_headers["Cookie"]) == (f"Bearer {KEY}", None)


def test_the_secrets_that_logs_hide_are_hidden_and_the_labels_stay_whole(dashboard, engine):
    line = 'flags{{token="{}",db="redis://{}@db",args="\\"password={}\\"",url="http://a:80",by="x@y"}} 1\n'
    engine.pages["/metrics"] = line.format("hf_" + "a" * 30, "me:sesame", "sesame")
    assert dashboard.get(PAGE).text == line.format(*["[redacted]"] * 3)


def test_it_needs_metrics_on_the_replicas_fleet(admin, fleet, make_fleet, make_user, engine):
    def status(owner, scope=Scope.METRICS, **terms):
        key = create_key(admin, owner, [scope], **terms)
        return Client().get(PAGE, headers={"Authorization": f"Bearer {key}"}).status_code

    other = make_fleet("other")
    assert (Client().get(PAGE).status_code, status(admin, Scope.INFER)) == (401, 403)
    assert status(make_user("omar", Scope.METRICS, other)) == status(admin, fleet_id=other.id) == 404
    assert engine.asked == []
    assert status(make_user("maria", Scope.METRICS, fleet)) == 200


def test_only_launched_replicas_that_run_are_listed_and_read(dashboard, fleet, engine):
    others = [
        fleet.replicas.create(url=engine.url, **fields)
        for fields in (
            {"state": "ready", "runtime": "external"},
            {"state": "starting"},
            {"state": "stopped", "stopped_at": timezone.now()},
        )
    ]
    assert {dashboard.get(f"/metrics/replicas/{each.id}").status_code for each in others} == {404}
    assert engine.asked == []
    labels = {
        "fleet": "chat",
        "replica": "ab12",
        "node": "local",
        "instance": "ab12",
        "__metrics_path__": PAGE,
    }
    assert dashboard.get("/metrics/replicas").json() == [{"targets": ["testserver"], "labels": labels}]


@pytest.mark.parametrize(
    ("page", "content_type", "reason"),
    [
        (302, "text/plain", "status 302"),
        (501, "text/plain", "Start llama-server with --metrics"),
        ("<script></script>", "text/html", "not in Prometheus's text format"),
        ("#" * 2000, "text/plain", "is over"),
    ],
    ids=["redirect", "none", "html", "large"],
)
def test_what_is_not_a_page_of_metrics_is_not_passed_on(
    dashboard, engine, monkeypatch, page, content_type, reason
):
    monkeypatch.setattr(engine_metrics, "MAX_BYTES", 1000)
    engine.pages["/metrics"], engine.content_type = page, content_type
    response = dashboard.get(PAGE)
    assert (response.status_code, reason in response.text, engine.asked) == (502, True, ["/metrics"])


def test_an_engine_that_is_endless_silent_or_gone_gives_an_error(dashboard, fleet, monkeypatch):
    def trickle():
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\n\r\n")
            while not threading.Event().wait(0.01):
                connection.sendall(b"#")

    monkeypatch.setattr(engine_metrics, "TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        fleet.replicas.create(id="ab12", state="ready", url=url, key=KEY)
        (sender := threading.Thread(target=trickle)).start()
        assert dashboard.get(PAGE).status_code == 504
        sender.join()
        assert dashboard.get(PAGE).status_code == 504
    assert dashboard.get(PAGE).text == "The engine cannot be read (ConnectError).\n"


def test_engines_that_hang_do_not_hold_up_the_pages(rf):
    entered, may_end = threading.Semaphore(0), threading.Event()

    def respond(request):
        if request.path == PAGE:
            entered.release()
            may_end.wait(30)
        return HttpResponse()

    site = availability.ConcurrencyLimitMiddleware(respond)
    with ThreadPoolExecutor(availability.MAX_CONCURRENT_PAGES) as pool:
        scrapes = [pool.submit(site, rf.get(PAGE)) for _ in range(availability.MAX_CONCURRENT_PAGES)]
        assert all(entered.acquire(timeout=30) for _ in range(availability.MAX_CONCURRENT_SCRAPES))
        assert site(rf.get("/metrics")).status_code == 200
        may_end.set()
    assert {each.result().status_code for each in scrapes} == {200}
