import json

import pytest

from benchmarks.fuzzing.caps import time_capped
from serving.api.sse import EventReader, frame

FRAMINGS = [
    b'\xef\xbb\xbfdata: {"a": {"b": 1}\r\ndata: }\r\n\r\n: ping\r\n\r\n'
    b'id: 1\r\ndata:{"\xc3\xa9": 2}\n\ndata: [DONE]\n\n',
    b'event: message\rdata: {"a": {"b": 1}}\r\rdata:\r\rdata: {"\xc3\xa9": 2}\r\r'
    b'data: [DONE]\r\rdata: {"cut": "}',
    b'data: {"a":\ndata\nerror: 1\ndata: {"b": 1}}\n\ndata: {"\xc3\xa9": 2}\n\ndata: [DONE]\n\ndata: {}\n',
]


def events_of(stream, size):
    reader = EventReader()
    return [event for at in range(0, len(stream), size) for event in reader.feed(stream[at : at + size])]


@pytest.mark.parametrize("stream", FRAMINGS)
def test_events_are_the_same_however_the_bytes_are_framed_and_split(stream):
    for size in range(1, len(stream) + 1):
        *payloads, last = events = events_of(stream, size)
        assert ([json.loads(each) for each in payloads], last) == ([{"a": {"b": 1}}, {"é": 2}], b"[DONE]")
        assert events_of(frame(*events), size) == events


def test_data_lines_are_joined_by_newlines_and_lose_one_leading_space():
    assert events_of(b"data:  a\ndata:b \n\n", 1) == [b" a\nb "]


def test_an_event_of_very_many_lines_is_read_in_good_time():
    with time_capped(2):
        [event] = events_of(b'data: {"a": [\n' + b"data: {},{}\ndata: ,{}\ndata: ,\n" * 30_000 + b"\n", 2**16)
    assert event.count(b"{}") == 90_000
