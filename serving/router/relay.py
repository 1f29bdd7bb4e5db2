"""One attempt at a request, on one replica."""

import json
import re
from contextlib import suppress
from typing import Any

import aiohttp

from serving.api import events
from serving.api.errors import ApiError
from serving.router.exchange import Exchange
from serving.router.rotation import Target

# An unstreamed answer is silent until it is whole. This is the openai package's own patience.
SILENT_REPLICA_S = 600
LAST_EVENT = re.compile(rb'"finish_reason"\s*:\s*"|^\s*\{\s*"error"\s*:\s*[{"]')


class ReplicaFailed(Exception):
    """The replica is at fault, not the request."""


def open_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # Idle connections are dropped before a server would, which could look like its failure.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1.5),
        timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=SILENT_REPLICA_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def relay(
    session: aiohttp.ClientSession, target: Target, exchange: Exchange, body: dict[str, Any]
) -> None:
    """Send the request without the client's headers, and pass the answer back under the fleet's name."""
    shown_as = None if target.model == body["model"] else body["model"]
    try:
        async with session.post(
            target.url + exchange.path,
            json=body | {"model": target.model},
            headers={"X-Request-Id": exchange.request_id},
            allow_redirects=False,
        ) as response:
            if response.status != 200:
                raise _refusal(response.status, await response.read())
            if response.content_type == events.CONTENT_TYPE:
                await _relay_stream(response, exchange, shown_as)
            else:
                await exchange.reply(200, _renamed(await response.read(), shown_as))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ReplicaFailed(type(error).__name__) from error


async def _relay_stream(response: aiohttp.ClientResponse, exchange: Exchange, shown_as: str | None) -> None:
    finished = False
    async for data in events.read_events(response.content.iter_any()):
        await exchange.send_event(_renamed(data, shown_as))
        finished = finished or data == events.DONE or bool(LAST_EVENT.search(data))
    if not finished:
        raise ReplicaFailed("the stream ended early")
    await exchange.end_stream()


def _renamed(content: bytes, model: str | None) -> bytes:
    if model is not None:
        with suppress(ValueError):
            if isinstance(payload := json.loads(content), dict) and "model" in payload:
                return json.dumps(payload | {"model": model}).encode()
    return content


def _refusal(status: int, content: bytes) -> Exception:
    # The client's key was good, so a replica's 401 or 403 is no fault of the client's.
    if status < 400 or status in (401, 403) or status >= 500:
        return ReplicaFailed(f"status {status}")
    try:
        payload = json.loads(content)
        error = payload.get("error", payload)
        if isinstance(error, str):
            return ApiError(status, error)
        code, param = (
            error[name] if isinstance(error.get(name), str) else None for name in ("code", "param")
        )
        return ApiError(status, str(error["message"]), code=code, param=param)
    except (ValueError, AttributeError, KeyError):
        return ApiError(status, f"The replica answered with status {status}.")
