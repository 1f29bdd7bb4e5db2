"""The engine's OpenAI-compatible HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from serving.api import events
from serving.api.bodies import CHAT_PATH, COMPLETION_PATH, MAX_BODY_BYTES, parse_body
from serving.api.errors import ApiError
from serving.api.requests import ChatRequest, CompletionRequest
from serving.api.responses import Answer, Json, model_card, model_list, usage
from serving.engine.loop import StepLoop
from serving.engine.prompts import Prompts
from serving.engine.scheduler import Generation, Piece
from serving.engine.text import TextStream


class Server:
    def __init__(self, name: str, device: str, prompts: Prompts, steps: StepLoop) -> None:
        self._name = name
        self._card = model_card(name, int(time.time())) | {"device": device}
        self._prompts = prompts
        self._steps = steps

    def application(self) -> web.Application:
        # The router adds a few fields to a body.
        app = web.Application(client_max_size=2 * MAX_BODY_BYTES, middlewares=[_errors_as_json])
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1" + CHAT_PATH, self._generate)
        app.router.add_post("/v1" + COMPLETION_PATH, self._generate)
        app.router.add_put("/v1/neighbours/{replicas:[1-9][0-9]*}", self._share_cores)
        return app

    async def _models(self, http: web.Request) -> web.Response:
        return web.json_response(model_list([self._card]))

    async def _share_cores(self, http: web.Request) -> web.Response:
        self._steps.share_cores(int(http.match_info["replicas"]))
        return web.Response(status=204)

    async def _generate(self, http: web.Request) -> web.StreamResponse:
        path = http.path.removeprefix("/v1")
        body = parse_body(path, await http.read())
        request = ChatRequest.parse(body) if path == CHAT_PATH else CompletionRequest.parse(body)
        prompt, max_new_tokens = await asyncio.to_thread(self._prompts.encode, request)

        inbox: asyncio.Queue[Piece | ApiError] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(item: Piece | ApiError) -> None:
            loop.call_soon_threadsafe(inbox.put_nowait, item)

        def used() -> Json:
            return usage(generation.prompt_length, len(generation.new_tokens))

        # A completion continues its prompt's text; a chat answer starts afresh.
        text = TextStream(self._prompts.decode, [] if path == CHAT_PATH else prompt, request.stop)
        generation = Generation(request, prompt, max_new_tokens, text, deliver)
        answer = Answer(self._name, chat=path == CHAT_PATH)
        self._steps.submit(generation)
        try:
            if request.stream:
                return await _stream(
                    http, answer, inbox, used if request.stream_options.include_usage else None
                )
            pieces = [piece async for piece in _pieces(inbox)]
            whole_text = "".join(piece.text for piece in pieces)
            return web.json_response(answer.whole(whole_text, str(pieces[-1].finish_reason), used()))
        finally:
            generation.over = True


async def _stream(
    http: web.Request, answer: Answer, inbox: asyncio.Queue[Piece | ApiError], used: Callable[[], Json] | None
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": events.CONTENT_TYPE})
    with suppress(ConnectionError):
        await response.prepare(http)
        try:
            async for piece in _pieces(inbox):
                await response.write(events.frame_json(answer.chunk(piece.text, piece.finish_reason)))
            if used:
                await response.write(events.frame_json(answer.usage_chunk(used())))
        except ApiError as error:
            await response.write(events.frame_json(error.body()))
        await response.write(events.frame(events.DONE))
    return response


async def _pieces(inbox: asyncio.Queue[Piece | ApiError]) -> AsyncIterator[Piece]:
    while True:
        if isinstance(piece := await inbox.get(), ApiError):
            raise piece
        yield piece
        if piece.finish_reason:
            return


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return web.json_response(error.body(), status=error.status)
