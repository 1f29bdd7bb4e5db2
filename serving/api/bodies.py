"""What every request must be, whichever engine answers it."""

import json
from typing import Any, NoReturn

from serving.api.errors import ApiError

CHAT_PATH = "/chat/completions"
COMPLETION_PATH = "/completions"
MAX_BODY_BYTES = 32 * 2**20


def parse_body(path: str, content: bytes) -> dict[str, Any]:
    try:
        body = json.loads(content, parse_constant=_refuse_constant)
    except RecursionError:
        raise ApiError(400, "The body is nested too deeply.") from None
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.")
    if not isinstance(body.get("model"), str):
        raise ApiError(400, "'model' must be the name of a fleet; /v1/models lists them.", param="model")
    if path == CHAT_PATH and not (isinstance(body.get("messages"), list) and body["messages"]):
        raise ApiError(400, "'messages' must be a list of at least one message.", param="messages")
    if path == COMPLETION_PATH and not isinstance(body.get("prompt"), str | list):
        raise ApiError(400, "'prompt' must be a string or a list.", param="prompt")
    return body


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")
