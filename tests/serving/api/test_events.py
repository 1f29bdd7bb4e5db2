import asyncio

import pytest

from serving.api.events import frame, read_events

STREAM = b': ping\r\n\r\nid: 1\r\ndata: {"a":\r\ndata: 1}\r\n\r\ndata:\xc3\xa9\n\ndata: [DONE]\n\ndata: cut'


def events_of(stream, size):
    async def chunks():
        for at in range(0, len(stream), size):
            yield stream[at : at + size]

    async def collect():
        return [event async for event in read_events(chunks())]

    return asyncio.run(collect())


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_events_are_the_same_however_the_bytes_are_split(size):
    assert events_of(STREAM, size) == [b'{"a":\n1}', "é".encode(), b"[DONE]"]


def test_data_of_several_lines_survives_framing():
    assert events_of(frame(b"one\ntwo"), 4) == [b"one\ntwo"]
