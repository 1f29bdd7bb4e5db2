import json
import os
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.fleets.models import Fleet
from fleetops.sizing.models import Prometheus
from fleetops.sizing.prometheus.polling import poll_all
from tests.support.commands import run
from tests.support.fleets import alerts

TOKEN = "s3cret-token"
ONE_FIGURE = json.dumps({"data": {"result": [{"metric": {}, "values": [[2e9, "1"]]}]}})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append(self.headers)
        self.send_response(self.server.status)
        self.send_header("Location", self.server.location)
        self.end_headers()
        self.wfile.write(self.server.body.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def answering(admin):
    """Starts a server that gives one answer to everything."""
    with ExitStack() as started:

        def start(status=200, body=ONE_FIGURE, location="/"):
            server = started.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
            vars(server).update(status=status, body=body, location=location, seen=[])
            server.url = f"http://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=[0.01]).start()
            started.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def add(tmp_path):
    (token := tmp_path / "token").write_text(f"{TOKEN}\n")
    (headers := tmp_path / "headers").write_text("X-Scope-OrgID: team\n")
    flags = f"--query rps --prometheus-token-file {token} --prometheus-header-file {headers}"
    return lambda server: run(f"fleet add chat --observed --prometheus {server.url} {flags}")


def test_credentials_go_to_their_own_address_and_to_no_later_one(answering, add):
    first, second = answering(), answering()
    add(first)
    assert (first.seen[0]["Authorization"], first.seen[0]["X-Scope-OrgID"]) == (f"Bearer {TOKEN}", "team")
    assert "are forgotten" in run(f"fleet set chat --prometheus {second.url}")
    assert (second.seen[0]["Authorization"], second.seen[0]["X-Scope-OrgID"]) == (None, None)


@pytest.mark.parametrize("extra", [{"isPartial": False, "warnings": None}, {"warnings": ["PromQL info: x"]}])
def test_a_complete_answer_is_accepted_whatever_it_says_of_the_query(answering, add, extra):
    assert "last gave 1 a second" in add(answering(body=json.dumps(json.loads(ONE_FIGURE) | extra)))


@pytest.mark.parametrize(("label", "total"), [("prometheus_replica", 3), ("replica", 6)])
def test_a_querys_series_are_added_unless_they_are_a_pairs_copies(answering, add, label, total):
    result = [{"metric": {"instance": "a", label: name}, "values": [[2e9, "3"]]} for name in "01"]
    assert f"last gave {total} a second" in add(answering(body=json.dumps({"data": {"result": result}})))


def test_a_redirect_is_not_followed(answering, add):
    elsewhere = answering()
    with pytest.raises(Refusal, match=f"redirect.*If {elsewhere.url} is Prometheus"):
        add(answering(307, location=f"{elsewhere.url}/api/v1/query_range"))
    assert elsewhere.seen == []


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, "<html>Grafana</html>", "not as Prometheus does"),
        (200, "[]", "not as Prometheus does"),
        (200, ONE_FIGURE.replace('"1"', '"one"'), "not as Prometheus does"),
        (502, "", "answered 502"),
        (200, '{"isPartial": true, ' + ONE_FIGURE[1:], "only a part of its data"),
        (200, f'{{"warnings": ["no store for {TOKEN}"], ' + ONE_FIGURE[1:], "only a part.*no store for …"),
        (400, json.dumps({"error": f"bad token {TOKEN}"}), "it says: bad token …"),
    ],
)
def test_another_kind_of_answer_is_named_without_the_token(answering, add, status, body, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        add(answering(status, body))
    assert TOKEN not in str(refusal.value)


def test_a_prometheus_is_polled_once_a_period_even_when_it_fails(answering, add):
    add(server := answering())
    server.status, server.seen = 503, []
    poll_all()
    poll_all()
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model m --prometheus http://127.0.0.1:1", "only for an --observed fleet"),
        ("--observed --backfill 1d", "needs --prometheus URL"),
        ("--observed --prometheus 127.0.0.1:1", "base URL"),
        ("--observed --prometheus http://me:pw@127.0.0.1:1", "must not contain a user name"),
        ("--observed --prometheus http://127.0.0.1:1 --selector app=chat", "quoted values"),
        ("--observed --prometheus http://127.0.0.1:1 --query speed=up", "unknown kind 'speed'"),
        ("--observed --prometheus http://127.0.0.1:1 --query http_requests_total", "that is a counter"),
        ("--observed --prometheus http://127.0.0.1:1 --backfill 500d", "at most 400d"),
        ("--observed --policy least-load", "would do nothing"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_anything_is_asked(admin, flags, cause):
    with pytest.raises(Refusal, match=cause):
        run(f"fleet add chat {flags}")
    assert not Fleet.objects.exists()


def sent_by_a_poll(server):
    Prometheus.objects.update(due_at=timezone.now())
    poll_all()
    return server.seen[-1]["Authorization"]


def test_a_token_is_read_again_when_its_link_moves_and_kept_when_its_file_is_gone(answering, tmp_path):
    server, link = answering(), tmp_path / "link"
    for name in ("first", "second"):
        (tmp_path / name).write_text(f"{name}-token\n")
    link.symlink_to("first")
    run(f"fleet add chat --observed --prometheus {server.url} --query rps --prometheus-token-file {link}")
    server.status = 401
    link.unlink()
    link.symlink_to("second")
    assert sent_by_a_poll(server) == "Bearer second-token"
    assert "cannot be read" not in alerts(Fleet.objects.get())
    for spoil in (lambda: link.write_text("not a token"), link.unlink, lambda: os.mkfifo(link)):
        spoil()
        assert sent_by_a_poll(server) == "Bearer second-token"
        assert "The token's file cannot be read" in alerts(Fleet.objects.get())


@pytest.mark.parametrize(
    "flag", ["--prometheus {other}", "--no-prometheus-credentials", "--prometheus-basic-file {login}"]
)
def test_a_tokens_file_is_forgotten_with_the_token(answering, add, tmp_path, flag):
    add(answering())
    (login := tmp_path / "login").write_text("reader:word")
    run(f"fleet set chat {flag.format(other=answering().url, login=login)}")
    source = Prometheus.objects.get()
    assert (source.token_file, TOKEN in str(source.headers)) == ("", False)
