import http.client

import openai
import pytest

from serving.api.request_body import MAX_BODY_BYTES
from tests.support.http import CLIENT, HELLO, text_of

AUTHORIZED = {"Authorization": "Bearer good"}


def error_of(response):
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert response.headers["X-Request-Id"]
    return response.status_code, error["code"]


def test_other_paths_go_to_the_wrapped_application(router):
    assert CLIENT.get(router.url + "/v1x").status_code == 418


def test_models_are_the_callers_fleets(router):
    assert [model.id for model in router.client.models.list()] == ["chat", "off"]
    assert router.client.models.retrieve("chat").id == "chat"
    with pytest.raises(openai.NotFoundError):
        router.client.models.retrieve("other")


def test_answers_come_under_the_fleets_name_with_the_routing_headers(router, rotate, stand_in):
    rotate(stand_in())
    response = router.post()
    assert (response.json()["model"], response.json()["choices"][0]["message"]["content"]) == (
        "chat",
        "0 1 2 ",
    )
    assert response.headers["X-Fleetops-Replica"] == "r0"
    assert response.headers["X-Fleetops-Queue-Ms"].isdigit()
    chunks = list(router.stream())
    assert (text_of(chunks), {chunk.model for chunk in chunks}) == ("0 1 2 ", {"chat"})
    assert router.client.completions.create(model="chat", prompt="Hi").choices[0].text == "0 1 2 "


def test_a_replica_gets_unknown_fields_and_never_the_key(router, rotate, stand_in):
    [replica] = rotate(stand_in())
    request_id = router.post(tools=[{"é": 1}]).headers["X-Request-Id"]
    assert replica.seen["body"] == {"model": "paced", "messages": HELLO, "tools": [{"é": 1}]}
    assert replica.seen["headers"]["x-request-id"] == request_id
    assert "good" not in str(replica.seen["headers"])


def test_refusals_have_openais_shape(router):
    assert error_of(CLIENT.get(router.url + "/v1/models")) == (401, "invalid_api_key")
    assert error_of(router.post(key="bad")) == (401, "invalid_api_key")
    assert error_of(router.post(key="scopeless")) == (403, "missing_scope")
    assert error_of(router.post(model="other")) == (404, "model_not_found")
    assert error_of(router.post(model="off")) == (503, "no_replicas")
    assert error_of(CLIENT.get(router.url + "/v1/files", headers=AUTHORIZED)) == (404, "unknown_url")


def test_a_malformed_body_is_a_400(router):
    for body in (
        b"",
        b"{",
        b"[]",
        b"\xff\xfe\xfd",
        b'\xef\xbb\xbf{"model": "chat", "messages": [1]}',
        b"[" * 100_000,
        b'{"model": 1}',
        b'{"model": "chat"}',
        b'{"model": "chat", "messages": []}',
        b'{"model": "chat", "messages": [1], "temperature": NaN}',
    ):
        response = CLIENT.post(router.url + "/v1/chat/completions", content=body, headers=AUTHORIZED)
        assert error_of(response) == (400, None), body[:60]


def test_a_body_over_the_limit_is_refused_unread(router):
    connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/v1/completions", headers=AUTHORIZED | {"Content-Length": MAX_BODY_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


@pytest.mark.parametrize("error", ['{"error": {"message": "Too long."}}', '{"message": "Too long."}'])
def test_a_replicas_refusal_reaches_the_client_and_is_not_retried(router, rotate, stand_in, error):
    [replica] = rotate(stand_in(status=400, error=error))
    response = router.post()
    assert (error_of(response), response.json()["error"]["message"]) == ((400, None), "Too long.")
    assert replica.seen["requests"] == 1


def test_a_body_that_is_nested_absurdly_is_refused_before_the_rest_is_sent(router):
    connection = http.client.HTTPConnection(router.url.removeprefix("http://"), timeout=30)
    connection.request(
        "POST", "/v1/completions", b'{"a":' * 300, AUTHORIZED | {"Content-Length": MAX_BODY_BYTES}
    )
    assert b"nested" in connection.getresponse().read()
    connection.close()


@pytest.mark.slow
def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(router, rotate, stand_in):
    rotate(stand_in())

    def body(size):
        yield b'{"model": "chat", "prompt": "'
        yield from (b"[" * 2**20 for _ in range(size // 2**20))
        yield b'"}'

    def status(size):
        return CLIENT.post(router.url + "/v1/completions", content=body(size), headers=AUTHORIZED).status_code

    assert (status(MAX_BODY_BYTES - 2**20), status(MAX_BODY_BYTES)) == (200, 413)


def test_fields_reach_the_replica_byte_for_byte(router, rotate, stand_in):
    [replica] = rotate(stand_in())
    odd = '"response_format":{"b": 1.10, "a": [12345678901234567890123, 1e400, "é\\u00e9"]}'
    body = f'{{"messages": [1], {odd}, "model": "chat"}}'.encode()
    assert (
        CLIENT.post(router.url + "/v1/chat/completions", content=body, headers=AUTHORIZED).status_code == 200
    )
    assert odd in replica.seen["bytes"]


def test_a_replica_gets_its_own_key(router, rotate, stand_in):
    rotate(stand_in(key="theirs"), key="theirs")
    assert router.post().status_code == 200


@pytest.mark.parametrize("placed", ["own chunk", "last choice"])
def test_usage_comes_in_one_last_chunk_and_only_when_asked_for(router, rotate, stand_in, placed):
    [replica] = rotate(stand_in(usage=placed))
    *chunks, last = router.stream(stream_options={"include_usage": True})
    assert [(len(chunk.choices), chunk.usage) for chunk in chunks] == [(1, None)] * 3
    assert (last.choices, last.usage.total_tokens, last.model) == ([], 10, "chat")
    assert [(len(chunk.choices), chunk.usage) for chunk in router.stream()] == [(1, None)] * 3
    assert replica.seen["body"]["stream_options"] == {"include_usage": True}


def test_a_server_that_refuses_to_report_usage_is_asked_once(router, rotate, stand_in):
    [replica] = rotate(stand_in(usage="refused"))
    assert ([text_of(router.stream()) for _ in range(2)], replica.seen["requests"]) == (["0 1 2 "] * 2, 3)


@pytest.mark.parametrize("classify_path", ["/v1/classify", "/classify"])
def test_embeddings_and_classify_are_routed(router, rotate, stand_in, classify_path):
    rotate(stand_in(paths=["/v1/embeddings", classify_path]))
    embedded = router.client.embeddings.create(model="chat", input=["a", "bcd"])
    assert (embedded.model, [each.embedding[0] for each in embedded.data]) == ("chat", [1, 3])
    for _ in range(2):
        assert router.post(path="/classify", input="ab").json()["data"] == [{"index": 0, "probs": [2, 0.5]}]
    assert error_of(router.post(path="/classify")) == (400, None)
    assert error_of(router.post()) == (404, "unsupported_endpoint")
