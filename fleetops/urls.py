from django.urls import include, path

# accounts takes one URL from the Django admin, so it comes before dashboards.
urlpatterns = [path("", include(f"fleetops.{app}.urls")) for app in ("thread", "accounts", "dashboards")]
handler500 = "fleetops.access.availability.server_error"
