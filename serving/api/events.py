"""Server-sent events, as streamed completions use them."""

import json
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

DONE = b"[DONE]"
CONTENT_TYPE = "text/event-stream"


def frame(data: bytes) -> bytes:
    return b"data: " + data.replace(b"\n", b"\ndata: ") + b"\n\n"


def frame_json(payload: dict[str, Any]) -> bytes:
    return frame(json.dumps(payload).encode())


async def read_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of each whole event, however the bytes were split."""
    unfinished = b""
    data: list[bytes] = []
    async for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        for raw_line in lines:
            line = raw_line.removesuffix(b"\r")
            if line.startswith(b"data:"):
                data.append(line[5:].removeprefix(b" "))
            elif not line and data:
                yield b"\n".join(data)
                data = []
