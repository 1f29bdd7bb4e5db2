"""The site's Celery application."""

import os
import threading
from functools import partial
from typing import Any

from celery import Celery
from celery.signals import worker_ready
from django.conf import settings

from fleetops.fleets.controller import wakeups
from fleetops.schedule import CONTROL_QUEUE, RECONCILE, ROUTING
from serving.protocol.celery_config import celery_settings

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleetops.settings")

app = Celery("fleetops", include=["fleetops.fleets.tasks", "fleetops.sizing.tasks", "serving.node.tasks"])
app.conf.update(celery_settings(settings.REDIS_URL), **ROUTING)


@worker_ready.connect
def listen_for_wakeups(**_: Any) -> None:
    if CONTROL_QUEUE not in app.amqp.queues.consume_from:
        return
    step = partial(app.send_task, RECONCILE, expires=2, ignore_result=True)
    threading.Thread(target=wakeups.listen, args=[step], daemon=True).start()
