import time
import uuid
from typing import Any

Json = dict[str, Any]


def model_card(name: str, created: int) -> Json:
    return {"id": name, "object": "model", "created": created, "owned_by": "fleetops"}


def model_list(cards: list[Json]) -> Json:
    return {"object": "list", "data": cards}


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


class Answer:
    """One request's answer, whole or as chunks that share an id."""

    def __init__(self, model: str, *, chat: bool) -> None:
        self._chat = chat
        self._role_sent = False
        self._common = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, text: str, finish_reason: str, used: Json) -> Json:
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        return self._wrap("chat.completion", [_choice(content, finish_reason)]) | {"usage": used}

    def chunk(self, text: str, finish_reason: str | None) -> Json:
        delta = {"content": text} if self._role_sent else {"role": "assistant", "content": text}
        self._role_sent = True
        content = {"delta": delta} if self._chat else {"text": text}
        return self._wrap("chat.completion.chunk", [_choice(content, finish_reason)])

    def usage_chunk(self, used: Json) -> Json:
        return self._wrap("chat.completion.chunk", []) | {"usage": used}

    def _wrap(self, chat_object: str, choices: list[Json]) -> Json:
        return {
            **self._common,
            "object": chat_object if self._chat else "text_completion",
            "choices": choices,
        }


def _choice(content: Json, finish_reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
