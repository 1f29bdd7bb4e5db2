"""The router parses no more of a completion than it must, since parsing blocks all its other requests."""

import json
import tracemalloc

import pytest

from serving.api.endpoints import CHAT


def request_with(**fields):
    return CHAT.read_request(CHAT.prompt, json.dumps({"model": "chat", "messages": [{}], **fields}).encode())


def test_an_answers_logprobs_are_passed_on_unparsed():
    logprobs = {"content": [{"token": "a", "logprob": -1.5, "bytes": [97]}] * 20_000}
    choices = [{"message": {"content": "a"}, "logprobs": logprobs, "finish_reason": "stop"}]
    content = json.dumps({"model": "m", "choices": choices, "usage": {"prompt_tokens": 3}}).encode()
    request = request_with(logprobs=True)
    tracemalloc.start()
    try:
        answer = CHAT.read_answer(request, content)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 3 * len(content)
    assert json.loads(answer.content) == json.loads(content) | {"model": "chat"}
    assert answer.usage.prompt_tokens == 3


@pytest.mark.parametrize(
    ("fields", "wanted"),
    [
        ({}, False),
        ({"logprobs": False}, False),
        ({"logprobs": None, "prompt_logprobs": None}, False),
        ({"logprobs": True}, True),
        ({"logprobs": 0}, True),
        ({"logprobs": False, "prompt_logprobs": 1}, True),
    ],
)
def test_only_a_request_for_logprobs_gets_the_slower_parser(fields, wanted):
    assert request_with(**fields).wants_logprobs is wanted
