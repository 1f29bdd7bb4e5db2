from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.utils.deprecation import MiddlewareMixin
from django_htmx.http import HttpResponseClientRefresh

from fleetops.access.permissions import Denied

PROSE_FIELDS = ("title", "why", "text", "rejected", "predict")


class DenialMiddleware(MiddlewareMixin):
    """Turns a failed permission check into the login page or a 403."""

    def process_exception(self, request: HttpRequest, exception: Exception) -> HttpResponse | None:
        if not isinstance(exception, Denied):
            return None
        if getattr(request, "htmx", False):
            # The whole page reloads, so that figures already on it go too.
            refresh = HttpResponseClientRefresh()
            refresh.status_code = 403
            return refresh
        if not request.user.is_authenticated and not _written(request):
            return redirect_to_login(request.get_full_path())
        return render(request, "403.html", {"exception": exception, "written": _written(request)}, status=403)


def expired_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    return render(request, "403_csrf.html", {"written": _written(request)}, status=403)


def _written(request: HttpRequest) -> str:
    """What a refused form held, to hand back to its author."""
    return "\n\n".join(text for name in PROSE_FIELDS if (text := request.POST.get(name)))
