import os
import ssl
from urllib.parse import parse_qs, urlsplit

from celery import Celery
from django.conf import settings

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "fleetops.settings")

CONTROL_QUEUE = "control"
PERIODS_S = {"fleetops.fleets.tasks.reconcile": 1, "fleetops.fleets.tasks.sample": 5}


def broker_url(redis_url: str) -> str:
    """Celery spells a Unix socket, and its database number, differently from redis-py."""
    parts = urlsplit(redis_url)
    if parts.scheme != "unix":
        return redis_url
    return (
        f"redis+socket://{parts.netloc}{parts.path}?virtual_host={parse_qs(parts.query).get('db', ['0'])[0]}"
    )


app = Celery("fleetops", include=["fleetops.fleets.tasks", "serving.node.tasks"])
app.conf.update(
    broker_url=broker_url(settings.REDIS_URL),
    broker_use_ssl={"ssl_cert_reqs": ssl.CERT_REQUIRED}
    if settings.REDIS_URL.startswith("rediss:")
    else False,
    broker_connection_max_retries=None,
    broker_connection_retry_on_startup=True,
    accept_content=["json"],
    task_default_queue=CONTROL_QUEUE,
    task_ignore_result=True,
    worker_enable_remote_control=False,
    beat_scheduler="celery.beat:Scheduler",
    # They expire, so that an outage leaves no backlog.
    beat_schedule={
        task: {"task": task, "schedule": period_s, "options": {"expires": 2 * period_s}}
        for task, period_s in PERIODS_S.items()
    },
)
