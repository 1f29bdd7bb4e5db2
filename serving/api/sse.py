"""Server-sent events, as streamed completions use them."""

import json
from codecs import BOM_UTF8
from typing import Any

DONE = b"[DONE]"
CONTENT_TYPE = "text/event-stream"
KEEP_ALIVE = b": keep-alive\n\n"


def frame(*events: bytes) -> bytes:
    """Each event is one line."""
    return b"data: " + b"\n\ndata: ".join(events) + b"\n\n"


def frame_json(payload: dict[str, Any]) -> bytes:
    return frame(json.dumps(payload).encode())


class EventReader:
    """Gives the data of each whole event, on one line, however the bytes were framed and split."""

    __slots__ = ("_after_return", "_data", "_more", "_unfinished")

    def __init__(self) -> None:
        self._unfinished = bytearray()
        # An event's first line, and its others.
        self._data, self._more = b"", bytearray()
        self._after_return = False

    @property
    def held_bytes(self) -> int:
        return len(self._unfinished) + len(self._data) + len(self._more)

    def feed(self, part: bytes) -> list[bytes]:
        if self._after_return or b"\r" in part:
            part = part.removeprefix(b"\n") if self._after_return else part
            self._after_return = part.endswith(b"\r")
            part = part.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = part.split(b"\n")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
        self._unfinished += rest
        events = []
        data, more = self._data, self._more
        for line in lines:
            if not line:
                if data:
                    events.append(data + more if more else data)
                    data = b""
                    more.clear()
            elif not data and line.startswith(b"data: "):
                data = line[6:]
            elif following := _data_in(line):
                # Some servers leave out the empty line between events.
                if not more and _is_whole(data):
                    events.append(data)
                    data = b""
                if data:
                    more += b" " + following
                else:
                    data = following
        self._data = data
        return events

    def finish(self) -> list[bytes]:
        """The last event, if the stream ended without its empty line but not in the middle of it."""
        return [data for data in self.feed(b"\n\n") if _is_whole(data)]


def _data_in(line: bytes) -> bytes:
    name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
    # Older builds of llama.cpp report a failure in a field of their own.
    if name == b"error":
        return b'{"error":%s}' % value.strip()
    return value.strip() if name == b"data" else b""


def _is_whole(data: bytes) -> bool:
    try:
        return data == DONE or (data.rstrip().endswith(b"}") and isinstance(json.loads(data), dict))
    except (ValueError, RecursionError):
        return False
