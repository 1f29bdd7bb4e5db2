"""One streamed answer as its client sees it, whichever replicas write it."""

import json
import re
from contextlib import suppress
from typing import Any

from serving.api.errors import ApiError
from serving.api.parsing import (
    BROKEN_OFF,
    Chunk,
    NotAnAnswer,
    Usage,
    broken_off,
    read_chunk,
    read_error,
    read_object,
)
from serving.api.sse import DONE
from serving.router.request import Request
from serving.router.stream_resume import Diverged, StreamReplay, Transcript

MODEL_FIELD = re.compile(rb'"model"\s*:\s*"(?:[^"\\]|\\.)*"')
# Every chunk of an answer has the same.
IDENTITY = ("id", "created")


class Stream:
    def __init__(self, request: Request) -> None:
        self.transcript = Transcript()
        self.usage: Usage | None = None
        self.done = False
        self.failure: ApiError | Diverged | NotAnAnswer | None = None
        self._request = request
        self._first = b""
        self._usage_event = b""
        self._replay: StreamReplay | None = None
        self._model: str | None = None
        self._model_field = self._renamed = b'"model":%s' % json.dumps(request.model).encode()

    def start_again(self) -> None:
        self.done, self.failure, self._model = False, None, None
        self._replay = StreamReplay(self.transcript) if self._first else None

    @property
    def is_whole(self) -> bool:
        """True if the client lacks nothing, whatever becomes of the replica."""
        if self._request.wants_usage and not self._usage_event:
            return False
        return self.every_choice_ended

    @property
    def every_choice_ended(self) -> bool:
        return len(self.transcript.finished) >= self._request.choices

    def take(self, events: list[bytes]) -> list[bytes]:
        """The events to pass on. It stops at the stream's end or failure, and notes which."""
        passed = []
        add = self.transcript.add
        try:
            for data in events:
                if data.startswith(DONE):
                    self._end()
                    break
                chunk = read_chunk(data)
                if chunk.error or chunk.object == "error":
                    raise read_error(data)
                for choice in chunk.choices or ():
                    if choice.finish_reason in BROKEN_OFF:
                        raise broken_off()
                if chunk.usage or self._replay:
                    if not (data := self._rewritten(data, chunk)):
                        continue
                    chunk = read_chunk(data)
                for choice in chunk.choices or ():
                    add(choice)
                if chunk.model != self._model:
                    self._note_model(data, chunk)
                passed.append(data.replace(self._model_field, self._renamed, 1))
                if not self._first and chunk.choices:
                    self._first = data
        except (ApiError, Diverged, NotAnAnswer) as failure:
            self.failure = failure
        except RecursionError:
            # The transcript may hold a part of the chunk, which the client does not.
            self.failure, self.transcript.comparable = NotAnAnswer(), False
        return passed

    def last_events(self) -> list[bytes]:
        return [self._usage_event, DONE] if self._usage_event else [DONE]

    def _end(self) -> None:
        if not self._first:
            raise NotAnAnswer
        if self._replay and not self._replay.caught_up:
            raise Diverged
        self.done = True

    def _note_model(self, data: bytes, chunk: Chunk) -> None:
        # A quote inside a string is escaped, so no answer's text can look like this field.
        if found := MODEL_FIELD.search(data):
            self._model, self._model_field = chunk.model, found[0]

    def _rewritten(self, data: bytes, chunk: Chunk) -> bytes:
        """Usage is kept for a last chunk of its own, and a replay loses what the client has."""
        request = self._request
        if chunk.usage:
            self.usage = chunk.usage
            if not chunk.choices and not request.wants_usage:
                return b""
        payload: dict[str, Any] = read_object(data) | {"model": request.model}
        if self._replay:
            first = read_object(self._first)
            payload |= {name: first[name] for name in IDENTITY if name in first}
            new_parts = map(self._replay.new_part, payload.get("choices") or [])
            payload["choices"] = [choice for choice in new_parts if choice]
        if chunk.usage and request.wants_usage:
            self._usage_event = _encoded(payload | {"choices": []})
        if not payload.get("choices"):
            return b""
        if not request.wants_usage:
            with suppress(KeyError):
                del payload["usage"]
        elif not request.wants_running_usage:
            payload["usage"] = None
        return _encoded(payload)


def _encoded(payload: dict[str, Any]) -> bytes:
    return json.dumps(payload, separators=(",", ":")).encode()
