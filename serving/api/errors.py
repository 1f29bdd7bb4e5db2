"""The error that a client of the API receives."""

from dataclasses import dataclass
from typing import Any

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(eq=False)
class ApiError(Exception):
    """An error with its HTTP status. `body` gives it in OpenAI's format."""

    status: int
    message: str
    code: str | None = None
    param: str | None = None
    retry_after_s: int = 5
    # Whether sending the same request again would not help.
    final: bool = False

    def __str__(self) -> str:
        return self.message

    def body(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = ERROR_TYPES.get(self.status, usual_type)
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}
