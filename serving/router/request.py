"""What the router needs to know of a request. The rest stays the client's bytes."""

import random
import re
import zlib
from typing import Any

import msgspec
from msgspec import Raw

from serving.api.errors import ApiError
from serving.api.request_body import ABSENT, COMPLETION_PATH, GENERATING_PATHS, PROMPT_FIELDS, split_body

BYTES_PER_TOKEN = 4
# An image or a sound costs the model far less than its bytes suggest.
ATTACHMENT_MARKS = (b";base64,", b'"data":')
ATTACHMENT_TOKENS = 1000
# A replica's cache saves little on less than the first.
PREFIX_BYTES = (512, 2048, 8192, 32768, 131072)
MAX_COUNT = 2**31
# These are parsed, which takes many times their size.
MAX_OPTIONS_BYTES = 4096
MAX_PROMPTS_COUNTED = 100_000

TRUE, FALSE = Raw(b"true"), Raw(b"false")
OPTIONS: msgspec.json.Decoder[dict[str, Any] | None] = msgspec.json.Decoder(dict[str, Any] | None)
LIST_OF_PROMPTS = re.compile(rb'\[\s*["\[]')


class Request:
    def __init__(self, path: str, content: bytes) -> None:
        fields = split_body(path, content)
        self.path = path
        self.model: str = msgspec.json.decode(fields.pop("model"))
        generates = path in GENERATING_PATHS
        stream = fields.get("stream", ABSENT) if generates else ABSENT
        if stream not in (ABSENT, TRUE, FALSE):
            raise ApiError(400, "'stream' must be true or false.", param="stream")
        self.stream = stream == TRUE
        self._options = _stream_options(fields.pop("stream_options", ABSENT)) if self.stream else {}
        self.wants_usage = self._options.get("include_usage") is True
        self.wants_running_usage = self.wants_usage and self._options.get("continuous_usage_stats") is True
        prompt = bytes(fields[PROMPT_FIELDS[path]])
        self.choices = (_count(fields.get("n")) or 1) * (
            _count_prompts(prompt) if path == COMPLETION_PATH else 1
        )
        # Of all its choices together. None where the client sets no limit.
        limit = _max_tokens(fields) if generates else 0
        self.max_tokens = limit and min(limit * self.choices, MAX_COUNT)
        self.seeded = fields.get("seed", ABSENT) != ABSENT
        if not self.seeded:
            fields.pop("seed", None)
        tools = fields.get("tools", ABSENT)
        self.has_tools = len(tools) > len(ABSENT)
        self.prompt_tokens = _estimate_tokens(prompt) + len(tools) // BYTES_PER_TOKEN
        self.prefixes = _prefixes(prompt) if generates and len(prompt) > PREFIX_BYTES[0] else ()
        self._return_to_pool = msgspec.json.encode(fields)

    def add_seed(self) -> None:
        """So that another replica can draw the same answer."""
        if not self.seeded:
            self.seeded, self._return_to_pool = (
                True,
                b'{"seed":%d,%s' % (random.getrandbits(31), self._return_to_pool[1:]),
            )

    def body_for(self, model: str, *, ask_for_usage: bool) -> tuple[bytes, memoryview]:
        """In two parts, so that a large body is not copied for each attempt."""
        opening = b'{"model":%s,' % msgspec.json.encode(model)
        if self.stream and (options := self._options | ({"include_usage": True} if ask_for_usage else {})):
            opening += b'"stream_options":%s,' % msgspec.json.encode(options)
        return opening, memoryview(self._return_to_pool)[1:]


def _stream_options(raw: Raw) -> dict[str, Any]:
    if len(raw) > MAX_OPTIONS_BYTES:
        raise ApiError(400, f"'stream_options' is over {MAX_OPTIONS_BYTES:,} bytes.", param="stream_options")
    try:
        return OPTIONS.decode(raw) or {}
    except ValueError:
        raise ApiError(400, "'stream_options' must be an object.", param="stream_options") from None


def _count_prompts(prompt: bytes) -> int:
    if not LIST_OF_PROMPTS.match(prompt):
        return 1
    at_most = prompt.count(b'"') // 2 + prompt.count(b"[")
    return at_most if at_most > MAX_PROMPTS_COUNTED else len(msgspec.json.decode(prompt, type=list[Raw]))


def _max_tokens(fields: dict[str, Raw]) -> int | None:
    limit = _count(fields.get("max_completion_tokens")) or _count(fields.get("max_tokens"))
    if fields.get("n_predict", ABSENT) == ABSENT:
        return limit
    # llama-server's own name for it, which it prefers. There, -1 is no limit.
    preferred = _count(fields["n_predict"])
    return preferred and max(preferred, limit or 0)


def _count(raw: Raw | None) -> int | None:
    """Whatever is not a plain count is for the replica to judge."""
    if raw is None or len(raw) > 18 or not (digits := bytes(raw)).isdigit():
        return None
    return min(int(digits), MAX_COUNT)


def _estimate_tokens(prompt: bytes) -> int:
    size = len(prompt)
    allowed = ATTACHMENT_TOKENS * BYTES_PER_TOKEN
    if size > allowed:
        for flag in ATTACHMENT_MARKS:
            end = 0
            while (start := prompt.find(flag, end)) >= 0 and (
                end := prompt.find(b'"', start + len(flag) + 2)
            ) >= 0:
                if prompt.find(b" ", start + len(flag) + 2, end) < 0:
                    size -= max(0, end - start - allowed)
    return max(1, size // BYTES_PER_TOKEN)


def _prefixes(prompt: bytes) -> tuple[tuple[int, int], ...]:
    """A checksum of each of the prompt's beginnings, with its tokens, the longest first."""
    sizes = (size for size in reversed(PREFIX_BYTES) if size < len(prompt))
    return tuple((zlib.crc32(memoryview(prompt)[:size]), size // BYTES_PER_TOKEN) for size in sizes)
