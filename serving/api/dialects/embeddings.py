"""Embeddings, classes and scores. Their answers are long lists of numbers, which are passed on unparsed."""

import msgspec

from serving.api.dialects.base import Request, WholeAnswer
from serving.api.parsing import MalformedAnswer, error_in, usage_in
from serving.api.request_body import FIELDS

PARSED_FIELDS = ("model", "usage", "error", "object")


def read_answer(request: Request, content: bytes) -> WholeAnswer:
    try:
        fields = FIELDS.decode(content)
        parsed = {name: msgspec.json.decode(fields[name]) for name in PARSED_FIELDS if name in fields}
    except (ValueError, RecursionError):
        raise MalformedAnswer from None
    if error := error_in(parsed, content):
        raise error
    if parsed.get("model", request.model) != request.model:
        content = msgspec.json.encode(fields | {"model": request.model})
    return WholeAnswer(content, usage_in(parsed))


def read_ranking(request: Request, content: bytes) -> WholeAnswer:
    """SGLang answers with a bare list."""
    if not content.startswith(b"["):
        return read_answer(request, content)
    try:
        msgspec.json.decode(content, type=list[msgspec.Raw])
    except (ValueError, RecursionError):
        raise MalformedAnswer from None
    return WholeAnswer(content, None)
