"""What a client sends, as the router and then the engine read it."""

import json
from contextlib import suppress
from typing import Any

from benchmarks.fuzzing.target import Target, in_parts
from serving.api import parameters, request_body
from serving.api.errors import ApiError
from serving.router.request import Request

READERS: dict[str, type[parameters.StrictParameters]] = {
    request_body.CHAT_PATH: parameters.ChatRequest,
    request_body.COMPLETION_PATH: parameters.CompletionRequest,
    request_body.EMBEDDING_PATH: parameters.EmbeddingRequest,
    request_body.CLASSIFY_PATH: parameters.EncodingRequest,
}
REWRITTEN = ("model", "stream_options", "seed")


def passes_the_gauge(parts: list[bytes]) -> bool:
    gauge = request_body.NestingGauge()
    with suppress(ApiError):
        for part in parts:
            gauge.feed(part)
        return True
    return False


def passed_on(content: bytes) -> dict[str, Any]:
    # Numbers stay text, since they must keep their very digits.
    fields = json.loads(content, parse_int=str, parse_float=str)
    return {name: value for name, value in fields.items() if name not in REWRITTEN}


def check_body(data: bytes) -> None:
    passes = passes_the_gauge([data])
    assert passes_the_gauge(in_parts(data)) == passes
    assert passes or request_body.needs_gauging(data)
    for path, reader in READERS.items() if passes else ():
        try:
            request = Request(path, data)
        except ApiError:
            continue
        assert min(request.choices, request.prompt_tokens) >= 1
        request.add_seed()
        forwarded = b"".join(request.body_for("upstream", ask_for_usage=True))
        assert passed_on(forwarded) == passed_on(data)
        with suppress(ApiError):
            reader.parse(request_body.parse_body(path, forwarded))


SEEDS = [
    rb'{"model":"m","messages":[{"role":"user","content":[{"text":"a\\\"\u00e9"}]}],"n":2,"max_tokens":9,'
    b'"stream":true,"stream_options":{"include_usage":true},"logprobs":true,"top_logprobs":2,"tools":[]}',
    b'{"model":"m","prompt":["a",[1,2]],"stop":"b","logit_bias":{"5":1.5},"seed":null,"n_predict":3}',
    b'\xef\xbb\xbf{"model":"m","input":[["a","b"],[1]],"truncate":true,"dimensions":2}',
    b'{"model":"m","prompt":"a;base64,%s","temperature":0.5}' % (b"A" * 4100),
]
TARGETS = {"body": Target(check_body, SEEDS)}
