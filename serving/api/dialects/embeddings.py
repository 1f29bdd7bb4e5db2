"""Embeddings and classification. Their answers are long lists of numbers, which are passed on unparsed."""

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
