"""Resumes a stream of chunks: records what the client has, and removes that from a retry's output."""

from collections import defaultdict
from typing import Any

from serving.api.dialects.base import CannotResume
from serving.api.parsing import Choice

# A choice's index, then the keys of one text in its deltas: (0, "tool_calls", 1, "function", "arguments").
TextPath = tuple[Any, ...]

# Fields that are sent once, not in pieces. A tool call's id differs between runs, and the first is kept.
LABELS = ("role", "id", "type")


class Diverged(CannotResume):
    def __init__(self) -> None:
        super().__init__("the next replica generated different text. Set `seed` or `temperature: 0`")


class Transcript:
    """The text, labels and finished choices that a client has received."""

    def __init__(self) -> None:
        self.texts: defaultdict[TextPath, bytearray] = defaultdict(bytearray)
        self.labels: set[TextPath] = set()
        self.finished: set[int | None] = set()
        self.size = 0
        self.comparable = True

    def add(self, choice: Choice) -> None:
        delta = choice.delta
        if delta is None:
            self._add((choice.index, "text"), choice.text)
        elif len(delta) == 1 and type(text := delta.get("content")) is str:
            # A fast path for nearly every chunk.
            self.texts[choice.index, "content"] += text.encode()
            self.size += len(text)
        else:
            self._add((choice.index,), delta)
        if choice.finish_reason:
            self.finished.add(choice.index)

    def _add(self, path: TextPath, value: Any) -> None:
        if not value:
            return
        if path[-1] in LABELS:
            self.labels.add(path)
        elif isinstance(value, str):
            self.texts[path] += value.encode()
            self.size += len(value)
        elif isinstance(value, dict):
            for name, inner in value.items():
                if name != "index":
                    self._add((*path, name), inner)
        elif _is_indexed(value):
            for item in value:
                self._add((*path, item["index"]), item)
        else:
            self.comparable = False


class StreamReplay:
    """Compares a retry with a transcript. It compares text, since a retry may cut its chunks differently."""

    def __init__(self, transcript: Transcript) -> None:
        self._unrepeated = {path: bytearray(text) for path, text in transcript.texts.items() if text}
        self._labels = frozenset(transcript.labels)
        self._finished = frozenset(transcript.finished)
        self._repeated = False

    @property
    def caught_up(self) -> bool:
        return not self._unrepeated

    def new_part(self, choice: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the choice without what the client has, or None if that leaves nothing."""
        index, field = choice.get("index", 0), "text" if choice.get("delta") is None else "delta"
        self._repeated = False
        new = self._trim((index,) if field == "delta" else (index, field), choice.get(field))
        if not new and not choice.get("finish_reason"):
            behind = self._repeated or index in self._finished or self._is_behind(index)
            # A token can have a logprob and no text.
            return None if behind or not choice.get("logprobs") else choice | {field: _empty(field)}
        if self._is_behind(index) or (new and index in self._finished):
            raise Diverged
        if index in self._finished:
            return None
        if self._repeated and choice.get("logprobs"):
            if new:
                # There is no telling which of the chunk's logprobs the client has.
                raise Diverged
            choice = choice | {"logprobs": None}
        return choice | {field: new or _empty(field)}

    def _is_behind(self, index: int) -> bool:
        return any(path[0] == index for path in self._unrepeated)

    def _trim(self, path: TextPath, value: Any) -> Any:
        if not value or path in self._labels:
            return None
        if isinstance(value, str):
            return self._trim_text(path, value)
        if isinstance(value, dict):
            parts = ((name, self._trim((*path, name), value[name])) for name in value if name != "index")
            return {name: new for name, new in parts if new}
        if _is_indexed(value):
            items = ((item["index"], self._trim((*path, item["index"]), item)) for item in value)
            return [{"index": index, **new} for index, new in items if new]
        return value

    def _trim_text(self, path: TextPath, text: str) -> str:
        if (unrepeated := self._unrepeated.get(path)) is None:
            return text
        encoded = text.encode()
        shared = min(len(encoded), len(unrepeated))
        if unrepeated[:shared] != encoded[:shared]:
            raise Diverged
        self._repeated = True
        del unrepeated[:shared]
        if not unrepeated:
            del self._unrepeated[path]
        return encoded[shared:].decode()


def _is_indexed(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get("index"), int) for item in value
    )


def _empty(field: str) -> Any:
    return {} if field == "delta" else ""
