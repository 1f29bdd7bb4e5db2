import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.openai_client import openai_client
from tests.support.paced import running_paced


@pytest.fixture(scope="module")
def client():
    with running_paced("--output-token-s 0.01 --slowdown 1 --context-tokens 100") as url:
        yield openai_client(url, "any")


@pytest.mark.slow
def test_a_stream_has_as_many_tokens_as_were_asked_for_and_counts_words(client):
    *chunks, last = client.chat.completions.create(
        model="paced",
        messages=[{"role": "user", "content": "one two three"}],
        max_tokens=30,
        stream=True,
        stream_options={"include_usage": True},
    )
    assert len("".join(each.choices[0].delta.content for each in chunks).split()) == 30
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (3, 30)


def test_requests_share_the_replica(client):
    began = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(lambda _: client.completions.create(model="paced", prompt="a", max_tokens=10), range(4))
        )
    # With a slowdown of 1, concurrency gains no throughput.
    assert time.monotonic() - began >= 4 * 10 * 0.01


def test_a_request_beyond_the_context_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="holds 100 tokens"):
        client.completions.create(model="paced", prompt="a", max_tokens=100)
