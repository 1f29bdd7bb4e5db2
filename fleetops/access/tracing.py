"""Each page's request has an id, as each routed one does."""

import logging
import secrets
import time
from collections.abc import Callable

from django.http import HttpRequest, HttpResponse

from serving.system.logs import request_id

logger = logging.getLogger(__name__)


class TracingMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        # Left set: Django logs a failed response after this returns, and each request has its own context.
        request_id.set(secrets.token_hex(16))
        began = time.monotonic()
        response = self.get_response(request)
        response["X-Request-Id"] = request_id.get()
        fields = {"status": response.status_code, "ms": round(1000 * (time.monotonic() - began))}
        logger.info("%s %a", request.method, request.path[:200], extra={"fields": fields})
        return response
