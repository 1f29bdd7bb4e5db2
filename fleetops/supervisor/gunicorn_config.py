"""Gunicorn's logger and hooks. Passing this module also stops it from running a stray gunicorn.conf.py."""

import sys
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.db import DatabaseError, connection
from gunicorn.glogging import Logger

from fleetops.errors import Refusal
from serving.system.logs import Formatter


class FormattedLogger(Logger):
    def setup(self, cfg: Any) -> None:
        super().setup(cfg)  # type: ignore[no-untyped-call]
        for handler in self.error_log.handlers:
            handler.setFormatter(Formatter())


logger_class = FormattedLogger


def on_starting(server: Any) -> None:
    """Checks the database's schema, because after a reload this code is newer than its supervisor's."""
    from fleetops.storage.schema import require_current

    try:
        with suppress(DatabaseError):
            require_current()
    except Refusal as refusal:
        server.log.error("%s", refusal)
        sys.exit(1)
    finally:
        connection.close()


def post_worker_init(worker: Any) -> None:
    with suppress(OSError):
        settings.HOME.web_pid_file.write_text(str(worker.ppid))
