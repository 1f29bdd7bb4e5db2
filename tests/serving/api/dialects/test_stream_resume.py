import json
import random

import pytest

from serving.api.dialects.base import CannotResume
from serving.api.dialects.stream_resume import Diverged
from serving.api.endpoints import CHAT
from serving.api.sse import EventReader


def new_stream(**body):
    body = {"model": "chat", "messages": [1], "stream": True} | body
    return CHAT.open_stream(CHAT.read_request(CHAT.prompt, json.dumps(body).encode()))


def chunk(delta, finish_reason=None, index=0, **more):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason, **more}
    return json.dumps({"id": "1", "model": "theirs", "choices": [choice]}).encode()


def pieces(text, chance):
    cuts = sorted(chance.sample(range(1, len(text)), chance.randint(0, 4)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def run_of(chance, call_id):
    """Two choices, interleaved and cut at random: one reasons and speaks, and the other calls a tool."""
    opening = {"index": 0, "id": call_id, "type": "function", "function": {"name": "look", "arguments": ""}}
    choices = [
        [chunk({"role": "assistant", "content": ""})]
        + [chunk({"reasoning_content": piece}) for piece in pieces("Hmm, naïve 🙂", chance)]
        + [chunk({"content": piece}) for piece in pieces('日本 "model":"theirs"', chance)]
        + [chunk({}, "stop")],
        [chunk({"role": "assistant", "tool_calls": [opening]}, index=1)]
        + [
            chunk({"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}, index=1)
            for piece in pieces('{"city": "Zürich"}', chance)
        ]
        + [chunk({}, "tool_calls", index=1)],
    ]
    events = []
    while choices := [chunks for chunks in choices if chunks]:
        events.append(chance.choice(choices).pop(0))
    return events


def as_a_client_joins(received):
    joined = {}

    def add(place, value):
        if isinstance(value, list):
            value = {item.pop("index"): item for item in value}
        if isinstance(value, dict):
            for name, inner in value.items():
                add(f"{place}/{name}", inner)
        elif value:
            joined[place] = joined.get(place, "") + value

    for event in EventReader().feed(received):
        assert json.loads(event)["model"] == "chat"
        add("", json.loads(event)["choices"])
    return joined


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_cut_anywhere_twice_joins_up_as_if_it_never_was(seed):
    chance = random.Random(seed)
    expected = as_a_client_joins(new_stream().take(run_of(chance, "call")))
    assert expected["/0/delta/content"] == '日本 "model":"theirs"'
    for _ in range(100):
        stream, sent = new_stream(n=2), b""
        for call_id in ("first", "second"):
            events = run_of(chance, call_id)
            sent += stream.take(events[: chance.randrange(len(events))])
            stream.restart()
        sent += stream.take([*run_of(chance, "third"), b"[DONE]"])
        joined = as_a_client_joins(sent)
        assert joined["/1/delta/tool_calls/0/id"] in ("first", "second", "third")
        assert (stream.done, joined | {"/1/delta/tool_calls/0/id": "call"}) == (True, expected)


@pytest.mark.parametrize(
    "second",
    [
        [chunk({"content": "One, too"})],
        [chunk({"content": "One,"}), chunk({}, "stop")],
        [chunk({"content": "One,"}), b"[DONE]"],
        [chunk({"reasoning_content": "First I think."})],
        [chunk({"content": "One, two, three"}, logprobs={"content": [{"token": "One"}]})],
    ],
)
def test_a_second_run_that_differs_adds_nothing(second):
    stream = new_stream()
    stream.take([chunk({"content": "One, two"})])
    stream.restart()
    assert (stream.take(second), type(stream.failure), stream.done) == (b"", Diverged, False)


def test_a_stream_is_complete_only_once_every_choice_has_ended():
    stream = new_stream(n=2)
    stream.take([chunk({"content": "a"}, "stop")])
    assert not stream.lacks_nothing
    stream.take([chunk({"content": "b"}, "stop", index=1)])
    assert stream.lacks_nothing


def test_what_is_not_text_cannot_be_compared():
    stream = new_stream()
    stream.take([chunk({"audio": {"samples": [1, 2]}})])
    with pytest.raises(CannotResume, match="not text"):
        stream.restart()
