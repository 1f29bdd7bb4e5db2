"""Validates a prompt's tokens, for every task."""

from serving.api.errors import ApiError

# Far above any real text. It avoids tokenizing megabytes only to refuse them.
MAX_CHARACTERS_PER_TOKEN = 32


def check_tokens(tokens: list[int], vocabulary: int, param: str) -> None:
    if not tokens:
        raise ApiError(400, f"'{param}' is empty.", param=param)
    if min(tokens) < 0 or max(tokens) >= vocabulary:
        message = f"'{param}' has a token outside the model's vocabulary. Use ids from 0 to {vocabulary - 1}."
        raise ApiError(400, message, param=param)


def too_long(message: str, param: str) -> ApiError:
    return ApiError(400, message, code="context_length_exceeded", param=param)
