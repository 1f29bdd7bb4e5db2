"""However a replica frames its answer, and whatever proxy stands in front, the client gets the same one."""

import json
import math
import shutil
import socket
import subprocess

import openai
import pytest

from serving.api.sse import DONE, EventReader, frame
from serving.router import client_connection
from tests.support.http import HELLO, text_of
from tests.support.waiting import wait_for

WORDS = [("naïve ", None), ("🙂", "stop")]
CHUNKS = [
    json.dumps(
        {"model": "m", "choices": [{"delta": {"content": text}, "finish_reason": end}]}, ensure_ascii=False
    )
    for text, end in WORDS
]
PLAIN = "".join(f"data: {data}\n\n" for data in (*CHUNKS, "[DONE]")).encode()
OK = b"HTTP/1.1 200 OK\r\n"
HEAD = OK + b"Content-Type: text/event-stream; charset=utf-8\r\n"
WHOLE = json.dumps({"choices": [{"message": {"content": "naïve 🙂"}, "finish_reason": "stop"}]}).encode()


def chunked(content, size):
    parts = [content[at : at + size] for at in range(0, len(content), size)]
    return b"Transfer-Encoding: chunked\r\n\r\n" + b"".join(
        b"%x\r\n%s\r\n" % (len(p), p) for p in (*parts, b"")
    )


RESPONSES = {
    "until it closes": HEAD + b"\r\n" + PLAIN,
    "with a length": HEAD + b"Content-Length: %d\r\n\r\n" % len(PLAIN) + PLAIN,
    "in chunks of 3": HEAD + chunked(PLAIN, 3),
    "after early hints": b"HTTP/1.1 103 Early Hints\r\n\r\n" + HEAD + chunked(PLAIN, 99),
    "after an interim answer's encoding": b"HTTP/1.1 100 Continue\r\nContent-Encoding: gzip\r\n\r\n"
    + HEAD
    + b"\r\n"
    + PLAIN,
    "with a trailer": HEAD + chunked(PLAIN, 99)[:-2] + b"Content-Encoding: gzip\r\n\r\n",
    "with no type": OK + b"\r\n" + PLAIN,
    "as JSON by name": OK + b"Content-Type: application/json\r\n\r\n" + PLAIN,
    "with CRLF and comments": HEAD + b"\r\n" + PLAIN.replace(b"\n\n", b"\r\n\r\n: ping\r\n\r\n"),
    "with no [DONE]": HEAD + b"\r\n" + PLAIN.removesuffix(b"data: [DONE]\n\n"),
}


def raw(response, size):
    return [response[at : at + size].decode("latin-1") for at in range(0, len(response), size)]


@pytest.mark.slow
def test_the_text_is_the_same_however_it_is_framed_and_split(router, rotate, stand_in):
    [replica] = rotate(stand_in())
    for name, response in RESPONSES.items():
        for size in (5, 10_000):
            replica.tell(raw=raw(response, size))
            before = replica.seen["requests"]
            assert text_of(router.stream()) == "naïve 🙂", name
            assert replica.seen["requests"] == before + 1, name


@pytest.mark.parametrize(
    "ending",
    [
        b'data: {"choices": [{"delta": {"content": "cu',
        b'data: {"error": {"message": "Out of memory."}}\n\ndata: [DONE]\n\n',
        b'data: {"choices": [{"delta": {}, "finish_reason": "abort"}]}\n\ndata: [DONE]\n\n',
        b'data: {"object": "error", "message": "Out of memory."}\n\ndata: [DONE]\n\n',
        b"data: <html>\n\n",
    ],
)
def test_a_stream_that_breaks_off_is_never_passed_on_as_whole(router, rotate, stand_in, ending):
    rotate(stand_in(raw=raw(HEAD + b"\r\ndata: " + CHUNKS[0].encode() + b"\n\n" + ending, 10_000)))
    first, last = router.post(stream=True).text.removesuffix("\n\n").split("\n\n")
    assert ("naïve" in first, json.loads(last.removeprefix("data: "))["error"]["code"]) == (
        True,
        "replica_failed",
    )


def test_a_refusal_inside_a_stream_becomes_its_status(router, rotate, stand_in):
    error = frame(b'{"error": {"code": 400, "message": "Too long."}}')
    [replica] = rotate(stand_in(raw=raw(HEAD + b"\r\n" + error, 999)))
    with pytest.raises(openai.BadRequestError, match="Too long"):
        router.stream()
    assert replica.seen["requests"] == 1


@pytest.mark.parametrize(
    "response",
    [
        b"SSH-2.0\r\n",
        OK + b"\r\n" + WHOLE.replace(b"stop", b"abort"),
        OK + b"\r\n<html>",
        OK + b'\r\n{"model": "m", "\\ud83d": 1}',
        pytest.param(OK + b'\r\n{"choices": [%s]}' % (b"9" * 5000), id="a very long number"),
        OK + b"Content-Length: 99\r\n\r\n{}",
        pytest.param(
            OK + b'\r\n{"choices": %s}' % (b'{"a":' * 600 + b"1" + b"}" * 600), id="nested absurdly"
        ),
    ],
)
def test_what_is_no_answer_is_a_502(router, rotate, stand_in, response):
    rotate(stand_in(raw=raw(response, 999)))
    assert router.post().status_code == 502


def test_an_answer_that_is_sent_twice_is_passed_on_once(router, rotate, stand_in):
    rotate(stand_in(raw=raw(2 * (OK + b"Content-Length: 2\r\n\r\n{}"), 10_000)))
    assert router.post().json() == {}


def test_the_negative_infinity_in_vllms_logprobs_is_passed_on(router, rotate, stand_in):
    choice = {"text": "a", "logprobs": {"token_logprobs": [-math.inf]}, "finish_reason": "stop"}
    answer = json.dumps({"model": "m", "choices": [choice], "usage": {"prompt_tokens": 1}}).encode()
    [replica] = rotate(stand_in(raw=raw(OK + b"\r\n" + answer, 999)))
    whole = router.post(logprobs=True).json()
    replica.tell(raw=raw(HEAD + b"\r\n" + frame(answer, DONE), 999))
    chunk = json.loads(EventReader().feed(router.post(stream=True, logprobs=True).content)[0])
    assert [(each["model"], each["choices"]) for each in (whole, chunk)] == [("chat", [choice])] * 2


@pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")
def test_tokens_pass_one_by_one_through_a_default_nginx_and_silence_is_filled(
    router, rotate, stand_in, tmp_path, monkeypatch
):
    monkeypatch.setattr(client_connection, "KEEP_ALIVE_S", 0)
    [replica] = rotate(stand_in(hang_at=1))
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = spare.getsockname()
    folders = "".join(f"{kind}_temp_path .;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"server {{ listen 127.0.0.1:{address[1]}; location / {{ proxy_pass {router.url}; }} }}"
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; events {}"
        f"http {{ access_log off; gzip on; {folders} {server} }}"
    )

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with subprocess.Popen(["nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
        try:
            wait_for(listens)
            proxied = router.client.with_options(base_url=f"http://127.0.0.1:{address[1]}/v1")
            with proxied.chat.completions.with_streaming_response.create(
                model="chat", messages=HELLO, stream=True
            ) as response:
                lines = filter(None, response.iter_lines())
                assert ('"0 "' in next(lines), next(lines)) == (True, ": keep-alive")
                replica.tell(hang_at=None)
                assert list(lines)[-1] == "data: [DONE]"
        finally:
            nginx.kill()
