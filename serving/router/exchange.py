"""One client's request and the reply to it, over ASGI."""

import asyncio
import json
import time
import uuid
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any

from serving.api import events
from serving.api.bodies import MAX_BODY_BYTES
from serving.api.errors import ApiError

Scope = dict[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[Mapping[str, Any]], Awaitable[None]]

STALLED_CLIENT_S = 60


class ClientGone(Exception):
    pass


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix("/v1")
        self.request_id = uuid.uuid4().hex
        self.arrived_at = time.time()
        self.reply_headers = {"x-request-id": self.request_id}
        self.streaming = False
        self._arrived = time.monotonic()
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive = receive
        self._send = send

    def header(self, name: str) -> str:
        return self._headers.get(name.encode(), b"").decode("latin-1")

    def elapsed_ms(self) -> float:
        return (time.monotonic() - self._arrived) * 1000

    async def read_body(self) -> bytes:
        declared = int(self.header("content-length") or 0)
        content = bytearray()
        more = True
        while max(declared, len(content)) <= MAX_BODY_BYTES:
            if not more:
                return bytes(content)
            message = await self._unless_stalled(self._receive())
            if message["type"] == "http.disconnect":
                raise ClientGone
            content += message.get("body", b"")
            more = message.get("more_body", False)
        raise ApiError(413, f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.")

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Do the work, and cancel it the moment that the client hangs up."""
        working = asyncio.create_task(work)
        hung_up = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([working, hung_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            hung_up.cancel()
            working.cancel()
            await asyncio.wait([working])
        if not working.cancelled():
            working.result()

    async def reply(self, status: int, content: bytes) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(content))})
        await self._write(content, more=False)

    async def reply_json(self, payload: dict[str, Any], status: int = 200) -> None:
        await self.reply(status, json.dumps(payload).encode())

    async def send_event(self, data: bytes) -> None:
        if not self.streaming:
            self.streaming = True
            unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
            await self._start(200, {"content-type": events.CONTENT_TYPE, **unbuffered})
        await self._write(events.frame(data), more=True)

    async def end_stream(self) -> None:
        await self._write(b"", more=False)

    async def fail(self, error: ApiError) -> None:
        if self.streaming:
            await self._write(events.frame_json(error.body()), more=False)
            return
        if error.status in (429, 503):
            self.reply_headers["retry-after"] = "5"
        if error.status == 401:
            self.reply_headers["www-authenticate"] = "Bearer"
        await self.reply_json(error.body(), error.status)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in (self.reply_headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _write(self, content: bytes, *, more: bool) -> None:
        message = {"type": "http.response.body", "body": content, "more_body": more}
        await self._unless_stalled(self._send(message))

    async def _unless_stalled(self, step: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(STALLED_CLIENT_S):
                return await step
        except (TimeoutError, OSError):
            raise ClientGone from None
