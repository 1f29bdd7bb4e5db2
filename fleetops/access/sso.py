"""Single sign-on: logs in the user whom a trusted proxy names in a header.

Django's RemoteUserMiddleware does not fit: it finds users by name only, and django-axes would count
each request of someone without an account as a failed login.
"""

from collections.abc import Callable

from django.conf import settings
from django.contrib import auth
from django.core.exceptions import MiddlewareNotUsed
from django.db.models import Q
from django.http import HttpRequest
from django.http.response import HttpResponseBase
from django.utils.deprecation import MiddlewareMixin

from fleetops.access.models import User

# The key, in the session and in request.META, of the name that the proxy sent.
SSO_NAME = "signed_on_as"


class SignOnMiddleware(MiddlewareMixin):
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponseBase]) -> None:
        if not settings.SSO_HEADER:
            raise MiddlewareNotUsed
        super().__init__(get_response)

    def process_request(self, request: HttpRequest) -> None:
        user = None
        if name := request.headers.get(settings.SSO_HEADER, "").strip():
            request.META[SSO_NAME] = name
            # Only ASCII is accepted, because lower-casing turns some other letters into ASCII ones.
            if name.isascii() and name.isprintable():
                named = Q(username=name.lower()) | Q(email__iexact=name)
                user = User.objects.filter(named, is_active=True).first()
        if user != request.user and SSO_NAME in request.session:
            auth.logout(request)
        if user and user != request.user:
            auth.login(request, user, "django.contrib.auth.backends.ModelBackend")
            request.session[SSO_NAME] = name
