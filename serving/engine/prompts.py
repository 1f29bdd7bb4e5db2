"""Requests to tokens."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from serving.api.errors import ApiError
from serving.api.requests import ChatRequest, CompletionRequest
from serving.weights import ModelError

# Far above any real text. It spares tokenizing megabytes only to refuse them.
MAX_CHARACTERS_PER_TOKEN = 32


class Prompts:
    def __init__(self, folder: Path, context_length: int) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._context_length = context_length
        self.end_token: int | None = self._tokenizer.eos_token_id
        if not self._tokenizer.encode("a", add_special_tokens=False):
            raise ModelError("The model has no tokenizer. Put its tokenizer.json beside the weights.")

    def decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def encode(self, request: ChatRequest | CompletionRequest) -> tuple[list[int], int]:
        """The prompt's tokens, and the most that may follow them."""
        if isinstance(request, ChatRequest):
            text, param = self._render(request), "messages"
            wanted = request.max_completion_tokens or request.max_tokens
        else:
            text, param, wanted = request.prompt, "prompt", request.max_tokens
        if len(text) > self._context_length * MAX_CHARACTERS_PER_TOKEN:
            raise self._too_long(f"the prompt has {len(text)} characters", param)
        # A chat template writes its own special tokens.
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=param == "prompt", verbose=False)
        if not tokens:
            raise ApiError(400, "The prompt is empty.", param=param)
        room = self._context_length - len(tokens)
        if (wanted or 1) > room:
            raise self._too_long(f"the prompt has {len(tokens)} and the answer needs {wanted or 1}", param)
        return tokens, wanted or room

    def _render(self, request: ChatRequest) -> str:
        if not self._tokenizer.chat_template:
            raise ApiError(400, "This model has no chat template. Use /v1/completions.", param="messages")
        messages = [
            {"role": "system" if message.role == "developer" else message.role, "content": message.content}
            for message in request.messages
        ]
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        except TemplateError as error:
            raise ApiError(
                400, f"The model's chat template refuses this: {error}", param="messages"
            ) from None

    def _too_long(self, detail: str, param: str) -> ApiError:
        message = f"The model's context holds {self._context_length} tokens, but {detail}."
        return ApiError(400, message, code="context_length_exceeded", param=param)
