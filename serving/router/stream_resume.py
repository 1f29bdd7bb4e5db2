"""What a stream's client has been sent, and how a second run of its request is joined to that."""

from collections import defaultdict
from typing import Any

from serving.api.parsing import Choice

# A choice's index, then the way to one text in its deltas: (0, "tool_calls", 1, "function", "arguments").
Place = tuple[Any, ...]

# Said once and not added to. A tool call's id differs from run to run, and the first one stands.
LABELS = ("role", "id", "type")


class Diverged(Exception):
    """The second run does not repeat what the client has."""


class Transcript:
    __slots__ = ("comparable", "finished", "labels", "size", "texts")

    def __init__(self) -> None:
        self.texts: defaultdict[Place, bytearray] = defaultdict(bytearray)
        self.labels: set[Place] = set()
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

    def _add(self, place: Place, value: Any) -> None:
        if not value:
            return
        if place[-1] in LABELS:
            self.labels.add(place)
        elif isinstance(value, str):
            self.texts[place] += value.encode("utf-8", "surrogatepass")
            self.size += len(value)
        elif isinstance(value, dict):
            for name, inner in value.items():
                if name != "index":
                    self._add((*place, name), inner)
        elif _is_indexed(value):
            for item in value:
                self._add((*place, item["index"]), item)
        else:
            self.comparable = False


class StreamReplay:
    """Compares by text, not by chunk: a second run may cut the same words differently."""

    def __init__(self, transcript: Transcript) -> None:
        self._owed = {place: bytearray(text) for place, text in transcript.texts.items() if text}
        self._labels = frozenset(transcript.labels)
        self._finished = frozenset(transcript.finished)
        self._repeated = False

    @property
    def caught_up(self) -> bool:
        return not self._owed

    def new_part(self, choice: dict[str, Any]) -> dict[str, Any] | None:
        """The choice without what the client has; None if that leaves nothing."""
        index, field = choice.get("index", 0), "text" if choice.get("delta") is None else "delta"
        self._repeated = False
        new = self._trim((index,) if field == "delta" else (index, field), choice.get(field))
        if not new and not choice.get("finish_reason"):
            behind = self._repeated or index in self._finished or self._owes(index)
            # A token can have a probability and no text.
            return None if behind or not choice.get("logprobs") else choice | {field: _empty(field)}
        if self._owes(index) or (new and index in self._finished):
            raise Diverged
        if index in self._finished:
            return None
        if self._repeated and choice.get("logprobs"):
            if new:
                # Nothing says which of the chunk's tokens the client has.
                raise Diverged
            choice = choice | {"logprobs": None}
        return choice | {field: new or _empty(field)}

    def _owes(self, index: int) -> bool:
        return any(place[0] == index for place in self._owed)

    def _trim(self, place: Place, value: Any) -> Any:
        if not value or place in self._labels:
            return None
        if isinstance(value, str):
            return self._trim_text(place, value)
        if isinstance(value, dict):
            parts = ((name, self._trim((*place, name), value[name])) for name in value if name != "index")
            return {name: new for name, new in parts if new}
        if _is_indexed(value):
            items = ((item["index"], self._trim((*place, item["index"]), item)) for item in value)
            return [{"index": index, **new} for index, new in items if new]
        return value

    def _trim_text(self, place: Place, text: str) -> str:
        if (owed := self._owed.get(place)) is None:
            return text
        said = text.encode("utf-8", "surrogatepass")
        shared = min(len(said), len(owed))
        if owed[:shared] != said[:shared]:
            raise Diverged
        self._repeated = True
        del owed[:shared]
        if not owed:
            del self._owed[place]
        return said[shared:].decode("utf-8", "surrogatepass")


def _is_indexed(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(item, dict) and isinstance(item.get("index"), int) for item in value
    )


def _empty(field: str) -> Any:
    return {} if field == "delta" else ""
