"""Throttling logins, with django-axes, and noting them in the audit log."""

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

# An address may fail this many times as often as one name may from it.
ADDRESS_LIMIT_FACTOR = 10


class Throttle(AxesDatabaseHandler):
    def get_failures(self, request: Any, credentials: dict[str, Any] | None = None) -> int:
        recent = AccessAttempt.objects.filter(
            ip_address=request.axes_ip_address, attempt_time__gte=timezone.now() - settings.AXES_COOLOFF_TIME
        )
        of_address: int = recent.aggregate(all=Sum("failures_since_start", default=0))["all"]
        return max(super().get_failures(request, credentials), of_address // ADDRESS_LIMIT_FACTOR)

    def user_login_failed(
        self, sender: object, credentials: dict[str, Any], request: Any = None, **more: Any
    ) -> None:
        if request is None:
            return
        was_locked_out = request.axes_locked_out
        super().user_login_failed(sender, credentials, request, **more)
        # A flood of those must not fill the log.
        if not was_locked_out:
            # What is not a user's name may be their password.
            known = User.objects.filter(username=name_tried(request, credentials)).first()
            text = f"A login failed, as {known or 'an unknown user'}."
            audit.note(None, Event.Topic.LOGIN, text + " That began a lockout." * request.axes_locked_out)


def name_tried(request: HttpRequest, credentials: dict[str, Any] | None) -> str:
    return str((credentials or request.POST).get("username") or "")[: MAX_NAME_LENGTH + 1]


def locked_out(request: HttpRequest, *_: object) -> HttpResponse:
    wait_s = int(settings.AXES_COOLOFF_TIME.total_seconds())
    response = render(request, "429.html", {"minutes": wait_s // 60}, status=429)
    response["Retry-After"] = wait_s
    return response


@receiver(signals.user_logged_in)
def _audit_login(request: HttpRequest, user: User, **_: object) -> None:
    audit.note(
        user, Event.Topic.LOGIN, "Logged in" + " through the sign-on proxy" * (SSO_NAME in request.META) + "."
    )


@receiver(signals.user_logged_out)
def _audit_logout(user: User | None, **_: object) -> None:
    if user:
        audit.note(user, Event.Topic.LOGIN, "Logged out.")
