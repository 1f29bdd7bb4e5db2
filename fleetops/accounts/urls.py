from django.contrib.auth.views import LogoutView
from django.views.generic import RedirectView

from fleetops.access.models import NAME_PATTERN
from fleetops.access.rules import admins, anyone, logged_in, route
from fleetops.accounts import managing, own

urlpatterns = [
    route("login/", anyone, own.Login.as_view(), "login"),
    route("logout/", anyone, LogoutView.as_view(), "logout"),
    route("account/", logged_in, own.account, "account"),
    # In place of the Django admin's own form, which would skip the audit log.
    route("admin/password_change/", admins, RedirectView.as_view(pattern_name="account")),
    route("users/", admins, managing.users, "users"),
    route(f"users/(?P<name>{NAME_PATTERN})/", admins, managing.user, "user"),
    route(f"groups/(?P<name>{NAME_PATTERN})/", admins, managing.group, "group"),
    route("audit/", admins, managing.audit_log, "audit"),
]
