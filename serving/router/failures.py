"""The ways in which an attempt fails, whose fault each is, and the error that the client gets."""

from collections.abc import Sequence

from serving.api.errors import ApiError
from serving.router.http_client import ConnectionBroken

# Few enough that a request which crashes replicas cannot take down a whole fleet.
MAX_ATTEMPTS = 3
BUSY = (429, 503)
NO_SUCH_ENDPOINT = (404, 405, 501)
# TGI's status for a failure of its model.
GENERATION_FAILED = 424
# The router has checked the client's key and read all of its body, so these are not the client's fault.
REPLICA_FAULTS = (401, 403, 407, 408)


class ReplicaFailed(Exception):
    """An attempt failed. The text is logged. Only the client sees `error`, which may quote a prompt."""

    def __init__(self, cause: str, error: ApiError | None = None) -> None:
        super().__init__(cause)
        self.error = error


class AttemptMoved(ConnectionBroken):
    """The router aborted the attempt, to retry the request on another replica."""


class AttemptTimedOut(AttemptMoved):
    """The replica sent nothing for too long on this attempt, even if it was serving others."""


def classify_error(error: ApiError) -> Exception:
    """Turns a replica's error into a failure to retry, unless the request itself is at fault."""
    status = error.status
    if status < 400 or status in REPLICA_FAULTS:
        return ReplicaFailed(f"it answered with status {status}")
    if status >= 500 or status in (*BUSY, *NO_SUCH_ENDPOINT, GENERATION_FAILED):
        return ReplicaFailed(f"it answered with status {status}", error)
    return error


def replica_status(failure: Exception) -> int | None:
    return failure.error.status if isinstance(failure, ReplicaFailed) and failure.error else None


def is_cache_overflow(failure: Exception) -> bool:
    """Whether llama-server has failed its running requests, because their shared KV cache was full."""
    return isinstance(failure, ReplicaFailed) and "Context size has been exceeded" in str(failure.error)


def not_resumed(reason: object, failures: Sequence[Exception]) -> ApiError:
    """Returns the error for a client that has received a part of its stream."""
    cause = ", because its KV cache was full" if any(map(is_cache_overflow, failures)) else ""
    message = f"The replica failed in mid-answer{cause}. The stream could not be resumed, because {reason}."
    return ApiError(502, message, code="replica_failed")


def out_of_attempts(failure: Exception, model: str, path: str) -> ApiError:
    """Returns the error for a client that has received nothing."""
    status = replica_status(failure)
    quote = f" It said: {failure.error}" if isinstance(failure, ReplicaFailed) and status else ""
    if status in NO_SUCH_ENDPOINT:
        return ApiError(404, f"No replica of {model} serves /v1{path}.{quote}", code="unsupported_endpoint")
    if status in BUSY:
        return ApiError(503, f"Each replica that was tried was too busy.{quote}", code="replicas_busy")
    message = f"The request failed on a replica {MAX_ATTEMPTS} times. The last time, {failure}.{quote}"
    # Some servers answer a malformed request with a 500, so sending it again would not help.
    return ApiError(502, message, code="replica_failed", final=status == 500)
