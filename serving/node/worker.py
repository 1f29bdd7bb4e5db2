"""The Celery application of a node that is not the site's own host."""

import os

from celery import Celery

from serving import log_lines
from serving.broker import celery_settings

# Celery warns of some things before it calls its hook.
log_lines.configure()
app = Celery("fleetops", include=["serving.node.tasks"], fixups=[])
app.conf.update(celery_settings(os.environ["REDIS_URL"]))
