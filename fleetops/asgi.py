import os

from django.conf import settings
from django.core.asgi import get_asgi_application

from serving.router.middleware import RouterMiddleware

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleetops.settings")
django_application = get_asgi_application()

from fleetops.fleets.callers import KeyDirectory  # noqa: E402  (models load only once Django has)

application = RouterMiddleware(django_application, settings.REDIS_URL, KeyDirectory())
