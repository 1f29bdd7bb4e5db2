"""What every request must be, whichever engine answers it."""

import json
import re
from array import array
from codecs import BOM_UTF8
from itertools import accumulate, compress
from operator import not_
from typing import Any

import msgspec
from msgspec import Raw

from serving.api.errors import ApiError

CHAT_PATH = "/chat/completions"
COMPLETION_PATH = "/completions"
EMBEDDING_PATH = "/embeddings"
CLASSIFY_PATH = "/classify"
# The field that holds what the model reads.
PROMPT_FIELDS = {
    CHAT_PATH: "messages",
    COMPLETION_PATH: "prompt",
    EMBEDDING_PATH: "input",
    CLASSIFY_PATH: "input",
}
GENERATING_PATHS = (CHAT_PATH, COMPLETION_PATH)

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 200
MAX_FIELDS = 1000

ABSENT = Raw(b"null")
FIELDS = msgspec.json.Decoder(dict[str, Raw])
STRING = re.compile(rb'"')
FILLED_LIST = re.compile(rb"\[\s*[^\s\]]")
STRING_OR_FILLED_LIST = re.compile(STRING.pattern + b"|" + FILLED_LIST.pattern)
HALF_A_CHARACTER = re.compile(rb"\\u[dD][89abAB]..(?!\\u)")
STEPS = bytes.maketrans(b"[{]}:", b"\x01\x01\xff\xff\x00")
ALL_BUT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:'))


class NestingGauge:
    """Follows a body's shape as it arrives, so that an absurd one is refused before the rest is read."""

    def __init__(self) -> None:
        self._depth = 0
        self._fields = 0
        self._in_string = False
        self._open_escape = b""

    def feed(self, part: bytes) -> None:
        plain = (self._open_escape + part).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if plain.endswith(b"\\") else b""
        between_quotes = plain.translate(STEPS, ALL_BUT_STRUCTURE).split(b'"')
        steps = array("b", b"".join(between_quotes[self._in_string :: 2]))
        self._in_string ^= len(between_quotes) % 2 == 0
        depths = list(accumulate(steps, initial=self._depth))
        if max(depths) > MAX_DEPTH:
            raise ApiError(400, f"The body is nested more than {MAX_DEPTH} levels deep.")
        self._depth = depths[-1]
        # A colon is a step of 0.
        self._fields += list(compress(depths, map(not_, steps))).count(1)
        if self._fields > MAX_FIELDS:
            raise ApiError(400, f"The body has more than {MAX_FIELDS:,} fields.")


def needs_gauging(whole: bytes) -> bool:
    """Nearly every body has too few brackets and colons to be refused, and counting those is quicker."""
    return len(whole) > MAX_DEPTH and (
        whole.count(b"[") + whole.count(b"{") > MAX_DEPTH
        or (len(whole) > MAX_FIELDS and whole.count(b":") > MAX_FIELDS)
    )


def split_body(path: str, content: bytes) -> dict[str, Raw]:
    """The body's fields, each still the client's own bytes."""
    try:
        if not content.isascii():
            content = content.removeprefix(BOM_UTF8)
            content.decode()
        fields = FIELDS.decode(content)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"The body is not UTF-8, at byte {error.start}.") from None
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except msgspec.ValidationError:
        raise ApiError(400, "The body must be a JSON object.") from None
    except msgspec.DecodeError as error:
        cause = "a string holds half of a surrogate pair" if HALF_A_CHARACTER.search(content) else error
        raise ApiError(400, f"The body is not valid JSON: {cause}.") from None
    if not STRING.match(fields.get("model", ABSENT)):
        raise ApiError(400, "'model' must be the name of a fleet; /v1/models lists them.", param="model")
    name = PROMPT_FIELDS[path]
    if path == CHAT_PATH:
        if not FILLED_LIST.match(fields.get(name, ABSENT)):
            raise ApiError(400, "'messages' must be a list of at least one message.", param=name)
    elif not STRING_OR_FILLED_LIST.match(fields.get(name, ABSENT)):
        raise ApiError(400, f"'{name}' must be a string, or a list that is not empty.", param=name)
    return fields


def model_named_in(content: bytes) -> str:
    """Of a body that may be malformed. Empty if it names none that can be read."""
    try:
        model = FIELDS.decode(content.removeprefix(BOM_UTF8)).get("model", ABSENT)
        return msgspec.json.decode(model, type=str)
    except (ValueError, RecursionError):
        return ""


def parse_body(path: str, content: bytes) -> dict[str, Any]:
    try:
        return {name: json.loads(bytes(value)) for name, value in split_body(path, content).items()}
    except ValueError:
        raise ApiError(400, "The body holds a number that is too long.") from None
