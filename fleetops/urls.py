from django.contrib.auth.views import LoginView, LogoutView
from django.urls import include, path, re_path

from fleetops.dashboards import admin, health
from fleetops.dashboards import views as dashboards
from fleetops.fleets.models import NAME_PATTERN

urlpatterns = [
    path("", include("fleetops.thread.urls")),
    path("dashboard/", dashboards.dashboard, name="dashboard"),
    re_path(rf"^dashboard/(?P<name>{NAME_PATTERN})/$", dashboards.dashboard, name="fleet-dashboard"),
    path("login/", LoginView.as_view(template_name="login.html"), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("admin/", admin.site.urls),
    path("healthz", health.healthz),
    # Where tools that are made for vLLM or llama-server look.
    path("health", health.healthz),
    path("readyz", health.readyz),
]
