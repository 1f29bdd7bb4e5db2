from django.contrib.auth.views import LoginView, LogoutView
from django.urls import path, re_path

from fleetops.dashboards import admin, health
from fleetops.dashboards import views as dashboards
from fleetops.thread import decide, files
from fleetops.thread import views as thread

urlpatterns = [
    path("", thread.thread, name="thread"),
    re_path(r"^entries/(?P<seq>[1-9][0-9]{0,14})/$", thread.entry, name="entry"),
    path("fleets/<str:name>/", thread.fleet, name="fleet"),
    path("fleets/<str:name>/decide/", decide.decide, name="decide"),
    path("log/", files.index, name="log"),
    path("log/<str:name>", files.file, name="log-file"),
    path("dashboard/", dashboards.dashboard, name="dashboard"),
    path("dashboard/<str:name>/", dashboards.dashboard, name="fleet-dashboard"),
    path("login/", LoginView.as_view(template_name="login.html"), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("admin/", admin.site.urls),
    path("healthz", health.healthz),
    path("readyz", health.readyz),
]
