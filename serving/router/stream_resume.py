"""What a stream's client has been sent, and how a second run of its request is joined to that."""

from collections import defaultdict
from typing import Any

from serving.api.parsing import Choice

# A choice's index, then the way to one text in its deltas: (0, "tool_calls", 1, "function", "arguments").
TextPath = tuple[Any, ...]

# Said once and not added to. A tool call's id differs from run to run, and the first one stands.
LABELS = ("role", "id", "type")


class Diverged(Exception):
    """The second run does not repeat what the client has."""


class Transcript:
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
            # Nearly every chunk.
            self.texts[choice.index, "content"] += text.encode("utf-8", "surrogatepass")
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
            self.texts[path] += value.encode("utf-8", "surrogatepass")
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
    """Compares by text, not by chunk: a second run may cut the same words differently."""

    def __init__(self, transcript: Transcript) -> None:
        self._unrepeated = {path: bytearray(text) for path, text in transcript.texts.items() if text}
        self._labels = frozenset(transcript.labels)
        self._finished = frozenset(transcript.finished)
        self._repeated = False

    @property
    def caught_up(self) -> bool:
        return not self._unrepeated

    def new_part(self, choice: dict[str, Any]) -> dict[str, Any] | None:
        """The choice without what the client has; None if that leaves nothing."""
        index, field = choice.get("index", 0), "text" if choice.get("delta") is None else "delta"
        self._repeated = False
        new = self._trim((index,) if field == "delta" else (index, field), choice.get(field))
        if not new and not choice.get("finish_reason"):
            behind = self._repeated or index in self._finished or self._is_behind(index)
            # A token can have a probability and no text.
            return None if behind or not choice.get("logprobs") else choice | {field: _empty(field)}
        if self._is_behind(index) or (new and index in self._finished):
            raise Diverged
        if index in self._finished:
            return None
        if self._repeated and choice.get("logprobs"):
            if new:
                # Nothing says which of the chunk's tokens the client has.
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
        said = text.encode("utf-8", "surrogatepass")
        shared = min(len(said), len(unrepeated))
        if unrepeated[:shared] != said[:shared]:
            raise Diverged
        self._repeated = True
        del unrepeated[:shared]
        if not unrepeated:
            del self._unrepeated[path]
        return said[shared:].decode("utf-8", "surrogatepass")


def _is_indexed(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get("index"), int) for item in value
    )


def _empty(field: str) -> Any:
    return {} if field == "delta" else ""
