"""What every request and response gets, before Django's own middleware and after it."""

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
CSP = f"{_BASE_CSP}; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; form-action 'self'"
logger = logging.getLogger(__name__)


def standalone_page_csp(style: str) -> str:
    """For one that carries its own style sheet, and loads nothing."""
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return f"{_BASE_CSP}; style-src 'sha256-{digest}'; img-src data:; form-action 'none'"


class HeadersMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        if settings.SECURE_SSL_REDIRECT:
            # Only a proxy that says "http" causes a redirect. One that says nothing would loop for ever.
            request.META.setdefault("HTTP_X_FORWARDED_PROTO", "https")
        before = audit.address.set(request.META.get("REMOTE_ADDR") or "unknown")
        try:
            response = self.get_response(request)
        finally:
            audit.address.reset(before)
        response.setdefault(CSP_HEADER, CSP)
        return response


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
