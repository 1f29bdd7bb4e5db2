"""The Celery application of a node that is not the site's own host."""

import os

from celery import Celery

from serving.protocol.celery_config import celery_settings

app = Celery("fleetops", include=["serving.node.tasks"], fixups=[])
app.conf.update(celery_settings(os.environ["REDIS_URL"]))
