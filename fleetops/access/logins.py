"""Locks out repeated failed logins, with django-axes, and writes logins to the audit log."""

from typing import Any

from axes.handlers.database import AxesDatabaseHandler
from axes.models import AccessAttempt
from django.conf import settings
from django.contrib.auth import signals
from django.db.models import Sum
from django.dispatch import receiver
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils import timezone

from fleetops.access import audit
from fleetops.access.models import MAX_NAME_LENGTH, Event, User
from fleetops.access.sso import SSO_NAME

# An IP address is locked out after this many times the failures that lock out one name.
ADDRESS_LIMIT_FACTOR = 10


class LockoutHandler(AxesDatabaseHandler):
    def get_failures(self, request: Any, credentials: dict[str, Any] | None = None) -> int:
        recent = AccessAttempt.objects.filter(
            ip_address=request.axes_ip_address, attempt_time__gte=timezone.now() - settings.AXES_COOLOFF_TIME
        )
        address_failures: int = recent.aggregate(all=Sum("failures_since_start", default=0))["all"]
        return max(super().get_failures(request, credentials), address_failures // ADDRESS_LIMIT_FACTOR)

    def user_login_failed(
        self, sender: object, credentials: dict[str, Any], request: Any = None, **kwargs: Any
    ) -> None:
        if request is None:
            return
        was_locked_out = request.axes_locked_out
        super().user_login_failed(sender, credentials, request, **kwargs)
        # Attempts during a lockout are not logged, so that they cannot flood the audit log.
        if not was_locked_out:
            # An unknown name is not logged, because it may be a mistyped password.
            user = User.objects.filter(username=attempted_username(request, credentials)).first()
            text = f"A login failed, as {user or 'an unknown user'}."
            if request.axes_locked_out:
                text += " That began a lockout."
            audit.log_event(None, Event.Topic.LOGIN, text)


def attempted_username(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    return str((credentials or request.POST).get("username") or "")[: MAX_NAME_LENGTH + 1]


def lockout_response(request: HttpRequest, *_: object) -> HttpResponse:
    wait_s = int(settings.AXES_COOLOFF_TIME.total_seconds())
    response = render(request, "429.html", {"minutes": wait_s // 60}, status=429)
    response["Retry-After"] = wait_s
    return response


@receiver(signals.user_logged_in)
def _audit_login(request: HttpRequest, user: User, **_: object) -> None:
    text = "Logged in through the sign-on proxy." if SSO_NAME in request.META else "Logged in."
    audit.log_event(user, Event.Topic.LOGIN, text)


@receiver(signals.user_logged_out)
def _audit_logout(user: User | None, **_: object) -> None:
    if user:
        audit.log_event(user, Event.Topic.LOGIN, "Logged out.")
