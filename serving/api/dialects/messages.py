"""Anthropic's Messages API."""

from typing import Any

from serving.api import parsing
from serving.api.dialects.base import Request, WholeAnswer
from serving.api.dialects.typed_events import Event, TypedRequest, TypedStream, count_of, frame, whole_answer
from serving.api.errors import ERROR_TYPES, ApiError
from serving.api.parsing import Usage, read_fields

HEADERS = (b"anthropic-version", b"anthropic-beta")
TYPES = ERROR_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class MessagesRequest(TypedRequest):
    limit_field, system_field = "max_tokens", "system"


def error_body(error: ApiError) -> dict[str, Any]:
    kind = TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def read_answer(request: Request, content: bytes) -> WholeAnswer:
    message = read_fields(content)
    if error := parsing.error_in(message, content):
        raise error
    # vLLM gives an answer that it aborted no reason.
    if "content" in message and not message.get("stop_reason"):
        raise parsing.aborted()
    return whole_answer(request, content, message, _usage_of(message.get("usage")), message.get("content"))


class MessagesStream(TypedStream):
    answer_field = "message"
    opening_types = ("message_start", "ping", "content_block_start")
    closing_types = ("message_delta", "message_stop")

    def restart(self) -> None:
        super().restart()
        self._counts: Event = {}
        self._has_stopped = False

    def read_event(self, event: Event) -> None:
        kind = event["type"]
        # The prompt's tokens come first, and the output's last.
        source = event.get("message") if kind == "message_start" else event
        if isinstance(source, dict) and isinstance(counts := source.get("usage"), dict):
            self._counts |= {name: count for name, count in counts.items() if count is not None}
        if kind == "message_delta" and isinstance(delta := event.get("delta"), dict):
            self._has_stopped |= bool(delta.get("stop_reason"))
        elif kind == "message_stop":
            if not self._has_stopped:
                raise parsing.aborted()
            self.usage, self.done = _usage_of(self._counts), True

    def error_event(self, error: ApiError) -> bytes:
        return frame(error_body(error))


def _usage_of(counts: Any) -> Usage | None:
    """Its `input_tokens` leaves out those that were read from the cache, or written to it."""
    if (prompt := count_of(counts, "input_tokens")) is None:
        return None
    cached, written = (count_of(counts, f"cache_{name}_input_tokens") for name in ("read", "creation"))
    prompt += (cached or 0) + (written or 0)
    return Usage(prompt, count_of(counts, "output_tokens"), {"cached_tokens": cached})
