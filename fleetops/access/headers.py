"""Middleware for the Content-Security-Policy, the client's address, request ids and the access log."""

import base64
import hashlib
import logging
import secrets
import time
from collections.abc import Callable

from django.conf import settings
from django.http import HttpRequest, HttpResponse

from fleetops.access import audit
from serving.system.logs import request_id

CSP_HEADER = "Content-Security-Policy"
_BASE_CSP = "default-src 'none'; base-uri 'none'; frame-ancestors 'none'"
_OWN_FILES = "script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'"
CSP = f"{_BASE_CSP}; {_OWN_FILES}"
logger = logging.getLogger(__name__)


def standalone_page_csp(style: str) -> str:
    """The policy for a page that has its style sheet inline, and loads nothing."""
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return f"{_BASE_CSP}; style-src 'sha256-{digest}'; img-src data:; form-action 'none'"


class HeadersMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if settings.SECURE_SSL_REDIRECT:
            # Redirect only if the proxy says "http". A proxy that omits the header would cause a loop.
            request.META.setdefault("HTTP_X_FORWARDED_PROTO", "https")
        token = audit.address.set(request.META.get("REMOTE_ADDR") or "unknown")
        try:
            response = self.get_response(request)
        finally:
            audit.address.reset(token)
        response.setdefault(CSP_HEADER, CSP)
        return response


class TracingMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        # Never reset: Django logs a failed response after this returns. Each request has its own context.
        request_id.set(secrets.token_hex(16))
        began = time.monotonic()
        response = self.get_response(request)
        response["X-Request-Id"] = request_id.get()
        fields = {"status": response.status_code, "ms": round(1000 * (time.monotonic() - began))}
        logger.info("%s %a", request.method, request.path[:200], extra={"fields": fields})
        return response
