import os
import signal
from typing import Any

from uvicorn_worker import UvicornWorker


class WebWorker(UvicornWorker):
    """Drains and exits when gunicorn's master is gone. Uvicorn's worker would hold the port for ever."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.config.timeout_notify = 1

    async def callback_notify(self) -> None:
        await super().callback_notify()
        if os.getppid() != self.ppid:
            signal.raise_signal(signal.SIGTERM)
