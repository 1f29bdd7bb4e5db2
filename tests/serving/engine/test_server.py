"""The engine as its own process, asked with the openai package."""

import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from serving.orders import Launch
from serving.weights import ModelSource
from tests.support.http import HELLO, text_of
from tests.support.tiny_model import CONTEXT
from tests.support.waiting import wait_for

CHAT = {"model": "tiny", "messages": HELLO, "temperature": 0, "max_tokens": 40}


@pytest.fixture(scope="module")
def client(tiny_model):
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        launch = Launch(
            name="tiny", model=ModelSource(str(tiny_model)), slots=2, socket_fd=listener.fileno(), ordinal=0
        )
        command = [sys.executable, "-m", "serving.engine"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()])
    with process.stdin:
        process.stdin.write(launch.model_dump_json().encode())
    yield openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=120)
    process.terminate()
    assert wait_for(lambda: process.poll() is not None)
    assert process.returncode == 0


def test_streamed_text_equals_unstreamed_text(client):
    whole = client.chat.completions.create(**CHAT)
    assert text_of(client.chat.completions.create(**CHAT, stream=True)) == whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.usage.completion_tokens) == ("length", 40)


def test_a_completion_ends_before_its_stop_string(client):
    request = {"model": "tiny", "prompt": "Once", "temperature": 0, "max_tokens": 60}
    text = client.completions.create(**request).choices[0].text
    stop = next(character for character in text[5:] if character.isalnum())
    chunks = list(client.completions.create(**request, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text.split(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_usage_comes_in_a_last_chunk_without_choices_and_only_on_request(client):
    *_, last = client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.completion_tokens) == ([], 40)
    assert not any(chunk.usage for chunk in client.chat.completions.create(**CHAT, stream=True))


def test_more_requests_than_slots_all_get_the_same_answer(client):
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(
            lambda _: client.chat.completions.create(**CHAT).choices[0].message.content, range(6)
        )
    assert len(set(answers)) == 1


@pytest.mark.parametrize(("length", "max_tokens"), [(CONTEXT, 1), (10, CONTEXT), (5_000_000, 1)])
def test_a_request_over_the_context_is_refused(client, length, max_tokens):
    with pytest.raises(openai.BadRequestError, match=str(CONTEXT)) as refusal:
        client.completions.create(model="tiny", prompt="a" * length, max_tokens=max_tokens)
    assert refusal.value.code == "context_length_exceeded"


def test_an_empty_prompt_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="empty"):
        client.completions.create(model="tiny", prompt="")
