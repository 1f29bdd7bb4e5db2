"""A replica that answers as slowly as a model, on little CPU. Its arguments are a port and a JSON `Pace`."""

import gc
import json
import os
import sys
import time
from itertools import count
from typing import Any

import uvloop
from aiohttp import web

from benchmarks.router.loopback import CHAT, COMPLETIONS, HOST
from benchmarks.router.upstreams.pacing import Pace, Pacer
from benchmarks.router.upstreams.text import CHARACTERS_PER_TOKEN, answer_to, tokens_in
from benchmarks.router.upstreams.wire import MODELS, Answer, wants_usage


class Handlers:
    def __init__(self, pace: Pace) -> None:
        self._pacer = Pacer(pace)
        self._serials = count()

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response(MODELS)

    async def condition(self, request: web.Request) -> web.Response:
        wanted = await request.json()
        self._pacer.slowdown, self._pacer.hung = wanted["slowdown"], wanted["hung"]
        return web.Response()

    async def generate(self, request: web.Request) -> web.StreamResponse:
        body = await request.json()
        is_chat = request.path == CHAT
        prompt = "".join(message["content"] for message in body["messages"]) if is_chat else body["prompt"]
        tokens = body.get("max_tokens") or body.get("max_completion_tokens") or 16
        # Names this process and this attempt, so that a stream that was resumed anywhere shows two.
        attempt = f"{os.getpid()}_{next(self._serials)}"
        answer = Answer(
            f"chatcmpl-{attempt}", f"fp_{attempt}", int(time.time()), is_chat, tokens_in(prompt), tokens
        )
        if body.get("stream"):
            return await self._stream(request, body, answer, answer_to(prompt, tokens))
        return await self._whole(answer, answer_to(prompt, tokens))

    async def _whole(self, answer: Answer, text: str) -> web.Response:
        async with self._pacer.slots:
            async for _ in self._pacer.chunks(answer.prompt_tokens, answer.output_tokens):
                pass
        return web.Response(body=answer.whole(text), content_type="application/json")

    async def _stream(
        self, request: web.Request, body: dict[str, Any], answer: Answer, text: str
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        # As vLLM does, it sends the headers before the request has a slot.
        await response.prepare(request)
        async with self._pacer.slots:
            async for tokens in self._pacer.chunks(answer.prompt_tokens, answer.output_tokens):
                piece = text[tokens.start * CHARACTERS_PER_TOKEN : tokens.stop * CHARACTERS_PER_TOKEN]
                await response.write(answer.chunk(piece, is_first=tokens.start == 0))
        await response.write_eof(b"".join(answer.ending(wants_usage(body))))
        return response


def serve(port: int, pace: Pace) -> None:
    handlers = Handlers(pace)
    application = web.Application()
    # No /load: vllm-router's power_of_two would poll it, and does far worse by figures a second old.
    application.add_routes(
        [
            *(web.get(path, handlers.models) for path in ("/v1/models", "/health")),
            *(web.post(path, handlers.generate) for path in (CHAT, COMPLETIONS)),
            web.post("/condition", handlers.condition),
        ]
    )
    # Garbage-collecting the imported modules would pause it for as long as the times being measured.
    gc.freeze()
    web.run_app(
        application,
        host=HOST,
        port=port,
        backlog=1024,
        access_log=None,
        handler_cancellation=True,
        handle_signals=False,
        loop=uvloop.new_event_loop(),
    )


if __name__ == "__main__":
    serve(int(sys.argv[1]), Pace(**json.loads(sys.argv[2])))
