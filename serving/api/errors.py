"""The error that a client of the API receives."""

from typing import Any

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error with its HTTP status. `body` gives it in OpenAI's format."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after_s: int = 5,
        final: bool = False,
    ):
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s
        # Whether sending the same request again would not help.
        self.final = final

    def body(self) -> dict[str, Any]:
        usual_type = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": str(self),
                "type": ERROR_TYPES.get(self.status, usual_type),
                "param": self.param,
                "code": self.code,
            }
        }
