"""The ways in which an attempt fails, whose fault each is, and what the client is told."""

from serving.api.errors import ApiError
from serving.router.http_client import ConnectionBroken
from serving.router.request import Request

# Few enough that a request which crashes replicas cannot take a whole fleet.
ATTEMPTS = 3
BUSY = (429, 503)
NO_SUCH_ENDPOINT = (404, 405, 501)
# The client's key was good and its body came whole, so these are no fault of the client's.
REPLICAS_OWN = (401, 403, 407, 408)


class ReplicaFailed(Exception):
    """Its text is for logs and the dashboard. Only the client hears `refusal`, which may quote the prompt."""

    def __init__(self, cause: str, refusal: ApiError | None = None) -> None:
        super().__init__(cause)
        self.refusal = refusal

    def has_status(self, statuses: tuple[int, ...]) -> bool:
        return self.refusal is not None and self.refusal.status in statuses


class AttemptMoved(ConnectionBroken):
    """The router took the request away."""


class AttemptTimedOut(AttemptMoved):
    """Its replica was silent on this request, whatever it did for others."""


def failure_or_refusal(error: ApiError) -> Exception:
    """What a replica's error is: a failure to retry, or the client's own."""
    status = error.status
    if status < 400 or status in REPLICAS_OWN:
        return ReplicaFailed(f"it answered with status {status}")
    if status >= 500 or status in (*BUSY, *NO_SUCH_ENDPOINT):
        return ReplicaFailed(f"it answered with status {status}", error)
    return error


def lacks_endpoint(failure: Exception) -> bool:
    return isinstance(failure, ReplicaFailed) and failure.has_status(NO_SUCH_ENDPOINT)


def is_busy(failure: Exception) -> bool:
    return isinstance(failure, ReplicaFailed) and failure.has_status(BUSY)


def cut_short(why: str) -> ApiError:
    return ApiError(502, f"The replica failed in mid-answer. {why}", code="replica_failed")


def given_up(failure: Exception, request: Request) -> ApiError:
    """For a client that has been sent nothing."""
    said = f" It said: {failure.refusal}" if isinstance(failure, ReplicaFailed) and failure.refusal else ""
    if lacks_endpoint(failure):
        message = f"No replica of {request.model} serves /v1{request.path}.{said}"
        return ApiError(404, message, code="unsupported_endpoint")
    if is_busy(failure):
        return ApiError(503, f"Each replica that was tried was too busy.{said}", code="replicas_busy")
    message = f"The request failed on a replica {ATTEMPTS} times. The last time, {failure}.{said}"
    # Some servers answer a malformed request with a 500.
    final = isinstance(failure, ReplicaFailed) and failure.has_status((500,))
    return ApiError(502, message, code="replica_failed", final=final)
