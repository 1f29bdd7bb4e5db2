"""The built-in engine's endpoints for chat and text completions."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from aiohttp import web

from serving.api import sse
from serving.api.endpoints import CHAT, COMPLETIONS, Endpoint
from serving.api.errors import ApiError
from serving.api.parameters import (
    ChatParameters,
    CompletionParameters,
    GenerationParameters,
    StrictParameters,
)
from serving.api.responses import Answer, Json, Logprob
from serving.engine.generate.choices import Choices
from serving.engine.generate.generation import Piece, Token
from serving.engine.generate.generator import Generator
from serving.engine.generate.prompts import Prompts

# The limit for an unstreamed answer, all of which is kept in memory.
MAX_LOGPROBS = 500_000


class GeneratingEndpoints:
    served: Mapping[Endpoint, type[StrictParameters]] = {
        CHAT: ChatParameters,
        COMPLETIONS: CompletionParameters,
    }

    def __init__(self, name: str, generator: Generator, prompts: Prompts) -> None:
        self.steps = generator
        self._name = name
        self._prompts = prompts

    async def answer(
        self, http: web.Request, request: ChatParameters | CompletionParameters
    ) -> web.StreamResponse | Json:
        encoded = await asyncio.to_thread(self._prompts.encode, request, self.steps.cache_tokens)
        if request.alternatives is not None and not request.stream:
            _check_logprobs(request.n * (request.alternatives + 1) * sum(most for _, most in encoded))
        answer = Answer(self._name, chat=isinstance(request, ChatParameters))
        with Choices(self.steps, self._prompts, request, encoded) as choices:
            if request.stream:
                return await self._stream(http, request, answer, choices)
            by_choice = defaultdict(list)
            async for pieces in choices.pieces():
                for piece in pieces:
                    by_choice[piece.choice].append(piece)

        def whole() -> Json:
            joined = (_joined(by_choice[choice]) for choice in sorted(by_choice))
            return answer.whole([self._choice(request, answer, piece) for piece in joined], choices.usage())

        return whole() if request.alternatives is None else await asyncio.to_thread(whole)

    async def _stream(
        self, http: web.Request, request: GenerationParameters, answer: Answer, choices: Choices
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": sse.CONTENT_TYPE})
        options = request.stream_options
        with suppress(ConnectionError):
            try:
                async for pieces in choices.pieces():
                    # The headers wait for the first piece, so that an early failure gets its status.
                    await response.prepare(http)
                    usage = (
                        choices.usage() if options.include_usage and options.continuous_usage_stats else None
                    )
                    # The openai package would count a logprob twice if it came with the role.
                    opening = dict.fromkeys(each.choice for each in pieces if answer.needs_role(each.choice))
                    to_send = [Piece(choice, "", None, []) for choice in opening] + pieces
                    chunks = (
                        answer.chunk([self._choice(request, answer, piece)], usage) for piece in to_send
                    )
                    await response.write(b"".join(map(sse.frame_json, chunks)))
                last = sse.frame_json(answer.chunk([], choices.usage())) if options.include_usage else b""
            except ApiError as error:
                if not response.prepared:
                    raise
                last = sse.frame_json(error.body())
            await response.write_eof(last + sse.frame(sse.DONE))
        return response

    def _choice(self, request: GenerationParameters, answer: Answer, piece: Piece) -> Json:
        logprobs = None if request.alternatives is None else list(map(self._logprob, piece.tokens))
        return answer.choice(
            piece.choice, piece.text, piece.finish_reason, logprobs, whole=not request.stream
        )

    def _logprob(self, token: Token) -> Logprob:
        return Logprob(
            self._prompts.bytes_of(token.id), token.logprob, list(map(self._logprob, token.alternatives))
        )


def _check_logprobs(count: int) -> None:
    if count > MAX_LOGPROBS:
        message = f"The answer could hold over {MAX_LOGPROBS:,} 'logprobs'. Stream it, or lower 'max_tokens'."
        raise ApiError(400, message, param="logprobs")


def _joined(pieces: list[Piece]) -> Piece:
    tokens = [token for piece in pieces for token in piece.tokens]
    return pieces[-1]._replace(text="".join(piece.text for piece in pieces), tokens=tokens)
