"""A stand-in replica, which has no model but answers as slowly as one. It counts a word as a token."""

import argparse
import asyncio
import heapq
import math
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from typing import Any

from aiohttp import web

from serving.api import sse
from serving.api.endpoints import CHAT, CLASSIFY, COMPLETIONS, EMBEDDINGS, Endpoint
from serving.api.errors import ApiError
from serving.api.request_body import MAX_BODY_BYTES, parse_body
from serving.api.responses import Answer, Json, item_list, model_card, model_list, usage

MODEL = "paced"
# Seconds of work in each chunk after the first. Few chunks cost little CPU, here and in the router.
CHUNK_S = 0.25
DEFAULT_OUTPUT_TOKENS = 16
# The endpoints that it serves, and how it answers each.
BUILDERS = {CHAT: partial(Answer, MODEL, chat=True), COMPLETIONS: partial(Answer, MODEL, chat=False)}
ITEMS: dict[Endpoint, Json] = {EMBEDDINGS: {"embedding": [1.0]}, CLASSIFY: {"label": MODEL, "probs": [1.0]}}


class SharedBatch:
    """Simulates a batch by processor sharing. All requests advance alike, so they share one work clock."""

    def __init__(self, slowdown: float, slots: int) -> None:
        self._slowdown = slowdown
        self._slots = asyncio.Semaphore(slots)
        self._concurrency = 0
        self._work_s, self._read_at = 0.0, time.monotonic()
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._serials = count()
        self._timer: asyncio.TimerHandle | None = None

    @asynccontextmanager
    async def joined(self) -> AsyncIterator[float]:
        """Keeps a request in the batch, and yields the work clock's time at which it joined."""
        async with self._slots:
            self._advance(joining=1)
            try:
                yield self._work_s
            finally:
                self._advance(joining=-1)

    async def until(self, work_s: float) -> None:
        reached = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (work_s, next(self._serials), reached))
        self._advance()
        await reached

    def _slowdown_factor(self) -> float:
        return 1 + self._slowdown * max(0, self._concurrency - 1)

    def _advance(self, joining: int = 0) -> None:
        now = time.monotonic()
        self._work_s += (now - self._read_at) / self._slowdown_factor()
        self._read_at = now
        self._concurrency += joining
        while self._waiting and self._waiting[0][0] <= self._work_s:
            if not (reached := heapq.heappop(self._waiting)[2]).cancelled():
                reached.set_result(None)
        if self._timer:
            self._timer.cancel()
        if self._waiting:
            delay_s = (self._waiting[0][0] - self._work_s) * self._slowdown_factor()
            self._timer = asyncio.get_running_loop().call_later(delay_s, self._advance)


class PacedReplica:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._batch = SharedBatch(options.slowdown, options.slots)

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response(model_list([model_card(MODEL, 0) | {"device": "stand-in"}]))

    async def answer(self, endpoint: Endpoint, http: web.Request) -> web.StreamResponse:
        try:
            body = parse_body(endpoint.prompt, await http.read())
            prompt_tokens = max(1, _tokens_in(body[endpoint.prompt.name]))
            output_tokens = _tokens_wanted(body) if endpoint in BUILDERS else 0
            if prompt_tokens + output_tokens > (most := self._options.context_tokens):
                message = f"The context holds {most} tokens, and this needs {prompt_tokens + output_tokens}."
                raise ApiError(400, message, code="context_length_exceeded")
        except ApiError as error:
            return web.json_response(endpoint.error_body(error), status=error.status)
        if not output_tokens:
            await self._work(prompt_tokens, 0)
            return web.json_response(item_list(MODEL, [ITEMS[endpoint]], prompt_tokens))
        answer, used = BUILDERS[endpoint](), usage(prompt_tokens, output_tokens)
        if not body.get("stream"):
            await self._work(prompt_tokens, output_tokens)
            choice = answer.choice(0, " la" * output_tokens, "length", None, whole=True)
            return web.json_response(answer.whole([choice], used))
        response = web.StreamResponse(headers={"Content-Type": sse.CONTENT_TYPE})
        wants_usage = isinstance(options := body.get("stream_options"), dict) and options.get("include_usage")
        with suppress(ConnectionError):
            await response.prepare(http)
            await self._stream(response, answer, prompt_tokens, output_tokens)
            last = sse.frame_json(answer.chunk([], used)) if wants_usage else b""
            await response.write_eof(last + sse.frame(sse.DONE))
        return response

    async def _work(self, prompt_tokens: int, output_tokens: int) -> None:
        async with self._batch.joined() as began:
            await self._batch.until(began + self._work_s(prompt_tokens, output_tokens))

    async def _stream(
        self, response: web.StreamResponse, answer: Answer, prompt_tokens: int, output_tokens: int
    ) -> None:
        chunk_tokens, sent = math.ceil(CHUNK_S / max(self._options.output_token_s, 1e-4)), 0
        async with self._batch.joined() as began:
            for written in (*range(1, output_tokens, chunk_tokens), output_tokens):
                await self._batch.until(began + self._work_s(prompt_tokens, written))
                ending = "length" if written == output_tokens else None
                choice = answer.choice(0, " la" * (written - sent), ending, None, whole=False)
                await response.write(sse.frame_json(answer.chunk([choice])))
                sent = written

    def _work_s(self, prompt_tokens: int, output_tokens: int) -> float:
        options = self._options
        return float(options.prompt_token_s * prompt_tokens + options.output_token_s * output_tokens)


def _tokens_in(prompt: Any) -> int:
    if isinstance(prompt, dict):
        return _tokens_in(prompt.get("content") or prompt.get("text") or "")
    if isinstance(prompt, list):
        return sum(map(_tokens_in, prompt))
    return len(str(prompt).split())


def _tokens_wanted(body: Json) -> int:
    limits = (body.get("max_completion_tokens"), body.get("max_tokens"), DEFAULT_OUTPUT_TOKENS)
    wanted = next(each for each in limits if each is not None)
    if type(wanted) is not int or wanted < 1:
        raise ApiError(400, "'max_tokens' must be a whole number, from 1.", param="max_tokens")
    return wanted


def amount(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ValueError
    return float(text)


def whole(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser("python -m serving.paced", description=__doc__)
    parser.add_argument("--port", type=int, required=True, help="on 127.0.0.1; 0 takes any")
    for flag, kind, default, meaning in (
        ("--start", amount, 0, "seconds until it listens"),
        ("--prompt-token-s", amount, 1 / 8000, "seconds for a prompt token, alone"),
        ("--output-token-s", amount, 0.03, "seconds for an output token, alone"),
        ("--slowdown", amount, 0.05, "n requests each take 1 + this x (n - 1) times as long"),
        ("--slots", whole, 4096, "requests beyond these wait inside it"),
        ("--context-tokens", whole, 1_000_000, "it refuses a longer request"),
    ):
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=f"{meaning} ({default})")
    options = parser.parse_args()
    # --start includes the imports, whose duration is taken to be the CPU time so far.
    time.sleep(max(0, options.start - time.process_time()))
    replica, application = PacedReplica(options), web.Application(client_max_size=2 * MAX_BODY_BYTES)
    application.router.add_get("/v1/models", replica.models)
    for endpoint in (*BUILDERS, *ITEMS):
        application.router.add_post("/v1" + endpoint.path, partial(replica.answer, endpoint))
    try:
        listener = socket.create_server(("127.0.0.1", options.port))
    except (OSError, OverflowError) as error:
        sys.exit(f"Cannot listen on port {options.port}: {error}. Choose another with --port.")
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
    web.run_app(
        application,
        sock=listener,
        backlog=1024,
        print=None,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )


if __name__ == "__main__":
    main()
