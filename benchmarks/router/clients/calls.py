"""Sends one request, and records its result."""

import asyncio
import json
import math
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.router.contestants.entry import Router
from benchmarks.router.loopback import CHAT, COMPLETIONS, url_of
from benchmarks.router.upstreams.text import answer_to, prompt_of
from benchmarks.router.upstreams.wire import MODEL


@dataclass(frozen=True)
class Request:
    serial: int
    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    stream: bool = True
    is_chat: bool = True

    @property
    def prompt(self) -> str:
        return prompt_of(self.serial, self.prompt_tokens)

    def body(self) -> dict[str, object]:
        asked: dict[str, object] = (
            {"messages": [{"role": "user", "content": self.prompt}]}
            if self.is_chat
            else {"prompt": self.prompt}
        )
        return {"model": MODEL, "max_tokens": self.output_tokens, "stream": self.stream} | asked

    def headers(self) -> dict[str, str]:
        return {}


@dataclass
class Call:
    """A request's result. Times run from when it was due, and are infinite for what never arrived."""

    request: Request
    due_at: float
    lateness_s: float = 0
    first_token_s: float = math.inf
    latency_s: float = math.inf
    text: str = ""
    fingerprints: set[str] = field(default_factory=set)
    finish_reasons: int = 0
    error: str = ""
    hung: bool = False

    def is_wrong(self) -> bool:
        """The text must be the whole answer, with one finish reason, or after an error a prefix of it."""
        expected = answer_to(self.request.prompt, self.request.output_tokens)
        if self.error:
            return not expected.startswith(self.text)
        return self.text != expected or self.finish_reasons != 1

    def elapsed_s(self) -> float:
        return time.monotonic() - self.due_at


class Refused(Exception):
    """The router said that the request failed."""


def connect(router: Router) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        url_of(router.port),
        headers={"Authorization": f"Bearer {router.key}"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
    )


async def make(session: aiohttp.ClientSession, call: Call, timeout_s: float | None) -> None:
    call.lateness_s = call.elapsed_s()
    path = CHAT if call.request.is_chat else COMPLETIONS
    body, headers = call.request.body(), call.request.headers()
    try:
        async with asyncio.timeout(timeout_s), session.post(path, json=body, headers=headers) as response:
            if response.status != 200:
                raise Refused(f"status {response.status}")
            if call.request.stream:
                await _read_stream(response, call)
            else:
                _take(await response.json(), call)
            call.latency_s = call.elapsed_s()
    except TimeoutError:
        call.error, call.hung = "no end in time", True
    except Refused as refusal:
        call.error = str(refusal)
    except (aiohttp.ClientError, ValueError) as error:
        call.error = type(error).__name__


async def _read_stream(response: aiohttp.ClientResponse, call: Call) -> None:
    data = b""
    async for line in response.content:
        if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
            _take(json.loads(data), call)
    if data != b"[DONE]":
        raise Refused("no [DONE]")


def _take(payload: dict[str, Any], call: Call) -> None:
    if "error" in payload:
        raise Refused("an error event")
    for choice in payload.get("choices", []):
        text = choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        if text and not call.text:
            call.first_token_s = call.elapsed_s()
        call.text += text
        call.finish_reasons += bool(choice.get("finish_reason"))
        if fingerprint := payload.get("system_fingerprint"):
            call.fingerprints.add(fingerprint)
