from django.urls import include, path

urlpatterns = [path("", include(f"fleetops.{app}.urls")) for app in ("thread", "dashboards", "accounts")]
handler500 = "fleetops.access.availability.server_error"
