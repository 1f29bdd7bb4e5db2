"""Answers in OpenAI's format. Nothing here is shared with the router that is being measured."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The fleet has this name too, so that no contestant has to rewrite it.
MODEL = "bench"
MODELS = {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "bench"}]}
DONE = b"data: [DONE]\n\n"


def wants_usage(request: Mapping[str, Any]) -> bool:
    return bool((request.get("stream_options") or {}).get("include_usage"))


@dataclass(frozen=True)
class Answer:
    id: str
    fingerprint: str
    created: int
    is_chat: bool
    prompt_tokens: int
    output_tokens: int
    # None for a replica with no prefix cache.
    cached_tokens: int | None = None

    def whole(self, text: str) -> bytes:
        content = {"message": {"role": "assistant", "content": text}} if self.is_chat else {"text": text}
        choice = {"index": 0, **content, "finish_reason": "length"}
        return self._encoded("chat.completion", choices=[choice], usage=self._usage())

    def chunk(self, text: str, *, is_first: bool = False, finish_reason: str | None = None) -> bytes:
        role = {"role": "assistant"} if is_first else {}
        content = {"delta": role | {"content": text}} if self.is_chat else {"text": text}
        return self._event(choices=[{"index": 0, **content, "finish_reason": finish_reason}])

    def ending(self, with_usage: bool) -> list[bytes]:
        usage = [self._event(choices=[], usage=self._usage())] if with_usage else []
        return [self.chunk("", finish_reason="length"), *usage, DONE]

    def _usage(self) -> dict[str, object]:
        details = {"prompt_tokens_details": {"cached_tokens": self.cached_tokens}}
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.output_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            **({} if self.cached_tokens is None else details),
        }

    def _event(self, **fields: object) -> bytes:
        return b"data: %s\n\n" % self._encoded("chat.completion.chunk", **fields)

    def _encoded(self, chat_kind: str, **fields: object) -> bytes:
        head = {
            "id": self.id,
            "object": chat_kind if self.is_chat else "text_completion",
            "created": self.created,
            "model": MODEL,
            "system_fingerprint": self.fingerprint,
        }
        return json.dumps(head | fields, separators=(",", ":"), ensure_ascii=False).encode()
