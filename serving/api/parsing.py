"""Reading what a replica answers: only the parts that the router acts on."""

import json
import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from serving.api.errors import ApiError
from serving.api.request_body import ABSENT, FIELDS

MAX_MESSAGE_LENGTH = 2000
# How vLLM and SGLang end an answer that they gave up on.
BROKEN_OFF = ("abort", "error")
BROKEN_OFF_FIELD = re.compile(rb'"finish_reason"\s*:\s*"(?:%s)"' % "|".join(BROKEN_OFF).encode())
NOT_WRITTEN = ("finish_reason", "id", "logprobs", "role", "type")


class NotAnAnswer(Exception):
    pass


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class Choice(Struct, gc=False):
    index: int | None = 0
    delta: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None


class Chunk(Struct, gc=False):
    object: str | None = None
    model: str | None = None
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None


CHUNK = msgspec.json.Decoder(Chunk)
USAGE: msgspec.json.Decoder[Usage | None] = msgspec.json.Decoder(Usage | None)


def read_object(content: bytes) -> dict[str, Any]:
    """As leniently as clients do: Python's servers write -Infinity, and others cut a character in two."""
    try:
        payload = json.loads(content.decode(errors="replace"))
    except (ValueError, RecursionError):
        raise NotAnAnswer from None
    if not isinstance(payload, dict):
        raise NotAnAnswer
    return payload


def read_chunk(data: bytes) -> Chunk:
    try:
        return CHUNK.decode(data)
    except (ValueError, RecursionError):
        try:
            return msgspec.convert(read_object(data), Chunk, strict=False)
        except ValueError:
            raise NotAnAnswer from None


def read_fields(content: bytes) -> dict[str, Raw]:
    try:
        return FIELDS.decode(content)
    except (ValueError, RecursionError):
        return {
            name.encode(errors="replace").decode(): Raw(json.dumps(value).encode())
            for name, value in read_object(content).items()
        }


def with_model(fields: dict[str, Raw], model: str) -> bytes:
    return msgspec.json.encode(fields | {"model": model})


def usage_in(fields: dict[str, Raw]) -> Usage | None:
    try:
        return USAGE.decode(fields.get("usage", ABSENT))
    except ValueError:
        return None


def broken_off() -> ApiError:
    return ApiError(500, "The replica broke off its answer.")


def error_in(fields: dict[str, Raw], content: bytes) -> ApiError | None:
    """Of a whole answer that came with status 200."""
    if fields.get("error", ABSENT) != ABSENT or fields.get("object") == Raw(b'"error"'):
        return read_error(content)
    return broken_off() if BROKEN_OFF_FIELD.search(fields.get("choices", ABSENT)) else None


def text_size(fields: dict[str, Raw]) -> int:
    """The characters in a whole answer's choices."""

    def size(value: Any) -> int:
        if isinstance(value, dict):
            return sum(size(inner) for name, inner in value.items() if name not in NOT_WRITTEN)
        return (
            sum(map(size, value)) if isinstance(value, list) else len(value) if isinstance(value, str) else 0
        )

    return size(json.loads(bytes(fields.get("choices", ABSENT)).decode(errors="replace"), parse_int=float))


def read_error(content: bytes, status: int | None = None) -> ApiError:
    """Servers give errors many shapes. With no status, as in a stream, the error's own code tells."""
    try:
        payload = read_object(content)
    except NotAnAnswer:
        payload = {}
    error = payload.get("error") or payload.get("detail") or payload
    if not isinstance(error, dict):
        error = {"message": error if isinstance(error, str) else json.dumps(error)}
    if status is None:
        stated = error.get("code")
        by_type = 400 if error.get("type") == "invalid_request_error" else 500
        status = stated if isinstance(stated, int) and 400 <= stated < 600 else by_type
    message = str(error.get("message") or f"The replica answered with status {status}.")
    code, param = (error[name] if isinstance(error.get(name), str) else None for name in ("code", "param"))
    return ApiError(status, message[:MAX_MESSAGE_LENGTH], code=code, param=param)


def as_one_chunk(content: bytes) -> bytes:
    """For a server that answers whole, though it was asked to stream."""
    payload = read_object(content)
    try:
        for choice in payload.get("choices") or []:
            if "message" in choice:
                payload["object"], choice["delta"] = "chat.completion.chunk", choice.pop("message")
                for index, call in enumerate(choice["delta"].get("tool_calls") or []):
                    call["index"] = index
    except (TypeError, AttributeError):
        raise NotAnAnswer from None
    return json.dumps(payload).encode()
