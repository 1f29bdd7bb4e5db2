"""An entry in the table is all that an endpoint needs. This one shares no format with OpenAI's."""

import json

import pytest

from serving.api.dialects.base import CannotResume, Request, Stream, WholeAnswer
from serving.api.endpoints import ENDPOINTS, Endpoint
from serving.api.parsing import Usage, read_fields
from serving.api.request_body import PromptField
from serving.router.metrics.meter import KeyUsage
from tests.support.http import send_only
from tests.support.router import FLEET, readings_in
from tests.support.waiting import wait_for


class PoemRequest(Request):
    def read_fields(self, fields, prompt):
        self.stream = "live" in fields
        self.max_tokens = int(bytes(fields.get("words", b"5")))


def read_poem(request, content):
    poem = read_fields(content)
    return WholeAnswer(json.dumps({"poem": poem["poem"]}).encode(), Usage(*poem["cost"]))


class VerseStream(Stream):
    def take(self, events):
        framed = b""
        for data in events:
            if "cost" in (event := read_fields(data)):
                self.usage, self.done = Usage(*event["cost"]), True
            else:
                self.text_size += len(event["verse"])
                framed += b"event: verse\ndata: %s\n\n" % data
        return framed

    def ending(self):
        return b"event: end\ndata: {}\n\n"

    def error_event(self, error):
        return b"event: oops\ndata: %d\n\n" % error.status

    def restart(self):
        if self.text_size:
            raise CannotResume("no poem is written twice")


POEMS = Endpoint(
    "/poems",
    PromptField("topic"),
    PoemRequest,
    read_poem,
    lambda request: VerseStream(),
    error_body=lambda error: {"oops": error.status},
)
OK = "HTTP/1.1 200 OK\r\n\r\n"
WHOLE = OK + '{"poem": "Roses", "cost": [11, 4]}'
VERSE = 'data: {"verse": "Roses"}\n\n'
COST = 'data: {"cost": [11, 4]}\n\n'


@pytest.fixture(autouse=True)
def in_the_table(monkeypatch):
    monkeypatch.setitem(ENDPOINTS, POEMS.path, POEMS)


@pytest.fixture
def poet(stand_in):
    return lambda answer="", **behaviour: stand_in(paths=["/v1/poems"], raw=[answer], **behaviour)


def ask(router, key="good", **body):
    return router.post(key, "/poems", **{"topic": "flowers"} | body)


@pytest.mark.parametrize(
    ("body", "answer", "expected"),
    [
        ({}, WHOLE, '{"poem": "Roses"}'),
        ({"live": 1}, OK + VERSE + COST, f"event: verse\n{VERSE}event: end\ndata: {{}}\n\n"),
    ],
    ids=["whole", "streamed"],
)
def test_it_is_queued_retried_and_metered(router, rotate, poet, queued, redis, body, answer, expected):
    waiting = send_only(router.url + "/v1/poems", {"model": "chat", "topic": "flowers"} | body, "good")
    wait_for(lambda: queued() == 1)
    failing, working = rotate(poet(status=500), poet(answer))
    response = waiting.getresponse()
    assert (response.read().decode(), response.headers["X-Fleetops-Replica"]) == (expected, "r1")
    assert failing.seen["requests"] == 1
    assert working.seen["body"] == {"model": "paced", "topic": "flowers"} | body
    router.stop()
    used = KeyUsage()
    for reading in readings_in(redis):
        if FLEET in reading.fleets and "good" in reading.fleets[FLEET].keys:
            used.add(reading.fleets[FLEET].keys["good"])
    assert (used.answered, used.prompt_tokens, used.completion_tokens) == (1, 11, 4)


def test_its_errors_have_its_own_shape_and_key_limits_use_its_estimates(router, rotate, poet):
    rotate(poet(WHOLE))
    assert ask(router, "bad").json() == {"oops": 401}
    assert ask(router, topic=1).json() == {"oops": 400}
    assert ask(router, "hundred-tokens", words=500).json() == {"oops": 429}
    assert ask(router, "hundred-tokens", words=50).json() == {"poem": "Roses"}


def test_a_stream_that_cannot_be_resumed_ends_in_its_own_error_event(router, rotate, poet):
    [replica] = rotate(poet(OK + VERSE))
    assert ask(router, live=1).text == f"event: verse\n{VERSE}event: oops\ndata: 502\n\n"
    assert replica.seen["requests"] == 1
