"""The unmodified openai and anthropic packages, through the router, against llama-server and vLLM."""

from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.support.http import CLIENT
from tests.support.llama_server import llama, needs_llama
from tests.support.router import totals_in
from tests.support.vllm import needs_vllm, vllm

pytestmark = pytest.mark.slow
HELLO = [{"role": "user", "content": "Count from 1 to 20."}]


@pytest.fixture(
    scope="module", params=[pytest.param("llama", marks=needs_llama), pytest.param("vllm", marks=needs_vllm)]
)
def engine(request, tmp_path_factory):
    if request.param == "llama":
        with llama(tmp_path_factory.mktemp("llama"), "-c", "4096") as url:
            yield SimpleNamespace(name="llama", url=url)
    else:
        with vllm("--served-model-name paced --max-model-len 1024 --enable-prompt-tokens-details") as (
            url,
            _,
        ):
            yield SimpleNamespace(name="vllm", url=url)


@pytest.fixture
def router(router, rotate, engine):
    rotate(engine)
    return router


@pytest.fixture
def claude(router):
    with anthropic.Anthropic(base_url=router.url, api_key="good", max_retries=0) as client:
        yield client


def metered(router, redis):
    router.stop()
    totals, _ = totals_in(redis)
    return totals.prompt_tokens, totals.completion_tokens


def test_responses_are_the_same_whole_and_streamed_and_are_metered(router, redis):
    request = {"model": "chat", "input": HELLO, "instructions": "Be brief.", "max_output_tokens": 16}
    whole = router.client.responses.create(**request, temperature=0)
    events = list(router.client.responses.create(**request, temperature=0, stream=True))
    last = events[-1].response
    assert events[0].type == "response.created"
    assert (
        "".join(each.delta for each in events if each.type == "response.output_text.delta")
        == whole.output_text
    )
    assert (whole.model, last.model, last.output_text) == ("chat", "chat", whole.output_text)
    assert metered(router, redis) == (2 * whole.usage.input_tokens, 2 * whole.usage.output_tokens)


def test_messages_are_the_same_whole_and_streamed_and_are_metered(router, claude, redis):
    request = {"model": "chat", "messages": HELLO, "system": "Be brief."}
    counted = claude.messages.count_tokens(**request).input_tokens
    request |= {"max_tokens": 8, "extra_body": {"temperature": 0}}
    whole = claude.messages.create(**request)
    with claude.messages.stream(**request) as stream:
        text, last = "".join(stream.text_stream), stream.get_final_message()
    assert (whole.model, last.model, last.stop_reason, text) == (
        "chat",
        "chat",
        "max_tokens",
        whole.content[0].text,
    )
    assert metered(router, redis) == (2 * counted, 16)


def test_each_sdk_understands_a_refusal(router, claude):
    too_long = "a b " * 5000
    with pytest.raises(anthropic.BadRequestError) as refused:
        claude.messages.create(model="chat", messages=[{"role": "user", "content": too_long}], max_tokens=8)
    assert refused.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.BadRequestError):
        router.client.responses.create(model="chat", input=too_long, max_output_tokens=16, stream=True)


@pytest.mark.parametrize("root", ["", "/v1"])
def test_tokenizing_goes_both_ways(router, engine, root):
    def post(path, **body):
        headers = {"Authorization": "Bearer good"}
        return CLIENT.post(router.url + root + path, json={"model": "chat"} | body, headers=headers).json()

    field = "content" if engine.name == "llama" else "prompt"
    assert post("/detokenize", tokens=post("/tokenize", **{field: "hello"})["tokens"])[field][-5:] == "hello"


@pytest.mark.parametrize("path", ["/chat/completions", "/responses", "/messages"])
def test_one_owners_prompt_is_not_cached_for_another(router, engine, path):
    def cached(key):
        turns = [{"role": "user", "content": f"{path} My PIN is 1234. " * 30}]
        body = (
            {"input": turns, "max_output_tokens": 16}
            if path == "/responses"
            else {"messages": turns, "max_tokens": 1}
        )
        usage = router.post(key, path, **body).json()["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        return (details.get("cached_tokens") or usage.get("cache_read_input_tokens") or 0) > 100

    # llama-server takes no salt.
    assert [cached(key) for key in ("ann", "ann-too", "bob")] == [False, True, engine.name == "llama"]
