"""Pages while the database is away, or has no connection to spare."""

import sys
import threading
from collections.abc import Callable

from django.conf import settings
from django.db import InterfaceError, OperationalError, connection
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.template.loader import render_to_string

from fleetops.access.middleware import submitted_text

# In one web worker. Each has a thread and a connection to the database.
MAX_CONCURRENT_PAGES = 8
MAX_WAIT_S = 10
RETRY_AFTER_S = 5


class ConcurrencyLimitMiddleware:
    """A crowd of readers waits here, and leaves the database's other connections to the control loop."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response
        self._places = threading.BoundedSemaphore(MAX_CONCURRENT_PAGES)

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if request.path.startswith(("/health", settings.STATIC_URL)):
            return self.get_response(request)
        if not self._places.acquire(timeout=MAX_WAIT_S):
            return _error_response(
                request, 503, "The site is handling too many page requests. Try again shortly."
            )
        try:
            return self.get_response(request)
        finally:
            # Django would keep it until the answer has been sent.
            if not connection.in_atomic_block:
                connection.close()
            self._places.release()


def server_error(request: HttpRequest) -> HttpResponse:
    if isinstance(sys.exception(), OperationalError | InterfaceError):
        return _error_response(
            request, 503, "The site's database is unavailable. Inference is not affected. Try again shortly."
        )
    return _error_response(
        request, 500, ("The site had an internal error. Its operators can find the details in the web log.")
    )


def _error_response(request: HttpRequest, status: int, message: str) -> HttpResponse:
    headers = {"Cache-Control": "no-store"} | ({"Retry-After": str(RETRY_AFTER_S)} if status == 503 else {})
    if request.path.startswith("/api/"):
        return JsonResponse({"error": {"message": message}}, status=status, headers=headers)
    # Without the request, whose user would be looked up in the database.
    page = render_to_string("500.html", {"message": message, "written": submitted_text(request)})
    return HttpResponse(page, status=status, headers=headers)
