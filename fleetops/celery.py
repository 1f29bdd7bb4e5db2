import os
import threading
from functools import partial
from typing import Any

from celery import Celery
from celery.signals import worker_ready
from django.conf import settings

from fleetops.fleets import nudging
from serving.broker import celery_settings

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleetops.settings")

CONTROL_QUEUE = "control"
# Its tasks can take a minute, which the control loop must not wait for.
SIZING_QUEUE = "sizing"
RECONCILE = "fleetops.fleets.tasks.reconcile"
PERIODS_S = {RECONCILE: 1, "fleetops.fleets.tasks.sample": 5, "fleetops.fleets.tasks.expire": 60}
PERIODS_S |= {"fleetops.sizing.tasks.distil": 5, "fleetops.sizing.tasks.poll": 5}

app = Celery("fleetops", include=["fleetops.fleets.tasks", "fleetops.sizing.tasks", "serving.node.tasks"])
app.conf.update(
    celery_settings(settings.REDIS_URL),
    task_default_queue=CONTROL_QUEUE,
    task_routes={"fleetops.sizing.tasks.*": {"queue": SIZING_QUEUE}},
    beat_scheduler="fleetops.beat:Beat",
    # They expire, so that an outage leaves no backlog.
    beat_schedule={
        task: {"task": task, "schedule": period_s, "options": {"expires": 2 * period_s}}
        for task, period_s in PERIODS_S.items()
    },
)


@worker_ready.connect
def listen_for_nudges(**_: Any) -> None:
    if CONTROL_QUEUE not in app.amqp.queues.consume_from:
        return
    step = partial(app.send_task, RECONCILE, expires=2, ignore_result=True)
    threading.Thread(target=nudging.listen, args=[step], daemon=True).start()
