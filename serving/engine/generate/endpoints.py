"""Chat and completions."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from typing import Any

from aiohttp import web

from serving.api import sse
from serving.api.errors import ApiError
from serving.api.parameters import ChatRequest, CompletionRequest, GenerationRequest
from serving.api.request_body import CHAT_PATH, GENERATING_PATHS
from serving.api.responses import Answer, Json, Logprob
from serving.engine.generate.choices import Choices
from serving.engine.generate.generation import Piece, Token
from serving.engine.generate.generator import Generator
from serving.engine.generate.prompts import Prompts

# In an answer that is not streamed, and so is held whole.
MAX_LOGPROBS = 500_000


class GeneratingEndpoints:
    paths: tuple[str, ...] = GENERATING_PATHS

    def __init__(self, name: str, generator: Generator, prompts: Prompts) -> None:
        self.steps = generator
        self._name = name
        self._prompts = prompts

    async def answer(self, http: web.Request, path: str, body: dict[str, Any]) -> web.StreamResponse | Json:
        request = ChatRequest.parse(body) if path == CHAT_PATH else CompletionRequest.parse(body)
        encoded = await asyncio.to_thread(self._prompts.encode, request, self.steps.cache_tokens)
        if request.alternatives is not None and not request.stream:
            _check_logprobs(request.n * (request.alternatives + 1) * sum(most for _, most in encoded))
        answer = Answer(self._name, chat=path == CHAT_PATH)
        with Choices(self.steps, self._prompts, request, encoded) as choices:
            if request.stream:
                return await self._stream(http, request, answer, choices)
            said = defaultdict(list)
            async for pieces in choices.pieces():
                for piece in pieces:
                    said[piece.choice].append(piece)

        def whole() -> Json:
            joined = (_joined(said[choice]) for choice in sorted(said))
            return answer.whole([self._choice(request, answer, piece) for piece in joined], choices.used())

        return whole() if request.alternatives is None else await asyncio.to_thread(whole)

    async def _stream(
        self, http: web.Request, request: GenerationRequest, answer: Answer, choices: Choices
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": sse.CONTENT_TYPE})
        options = request.stream_options
        with suppress(ConnectionError):
            try:
                async for pieces in choices.pieces():
                    # Not before, so that a request which fails at once gets its status.
                    await response.prepare(http)
                    used = (
                        choices.used() if options.include_usage and options.continuous_usage_stats else None
                    )
                    # The openai package would count a logprob twice if it came with the role.
                    opening = dict.fromkeys(each.choice for each in pieces if answer.owes_role(each.choice))
                    said = [Piece(choice, "", None, []) for choice in opening] + pieces
                    chunks = (answer.chunk([self._choice(request, answer, piece)], used) for piece in said)
                    await response.write(b"".join(map(sse.frame_json, chunks)))
                last = sse.frame_json(answer.chunk([], choices.used())) if options.include_usage else b""
            except ApiError as error:
                if not response.prepared:
                    raise
                last = sse.frame_json(error.body())
            await response.write_eof(last + sse.frame(sse.DONE))
        return response

    def _choice(self, request: GenerationRequest, answer: Answer, piece: Piece) -> Json:
        logprobs = None if request.alternatives is None else list(map(self._logprob, piece.tokens))
        return answer.choice(
            piece.choice, piece.text, piece.finish_reason, logprobs, whole=not request.stream
        )

    def _logprob(self, token: Token) -> Logprob:
        return Logprob(
            self._prompts.bytes_of(token.id), token.logprob, list(map(self._logprob, token.likeliest))
        )


def _check_logprobs(count: int) -> None:
    if count > MAX_LOGPROBS:
        message = f"The answer could hold over {MAX_LOGPROBS:,} 'logprobs'. Stream it, or lower 'max_tokens'."
        raise ApiError(400, message, param="logprobs")


def _joined(pieces: list[Piece]) -> Piece:
    tokens = [token for piece in pieces for token in piece.tokens]
    return pieces[-1]._replace(text="".join(piece.text for piece in pieces), tokens=tokens)
