import asyncio
import gc
import logging
import os
import resource
import signal
from contextlib import suppress
from typing import Any

from uvicorn_worker import UvicornWorker

OPEN_FILES = 65536


class WebWorker(UvicornWorker):
    """Drains and exits when gunicorn's master is gone. Uvicorn's worker would hold the port for ever."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.config.callback_notify = None
        # As it stops, it first tells callers not to use their connections again.
        self.config.timeout_lame_duck = 1
        self.config.server_header = False
        # Gunicorn keeps no access log here, and uvicorn would still prepare a line for each request.
        logging.getLogger("uvicorn.access").handlers.clear()
        _allow_many_connections()
        # What is loaded by now stays for good. A full collection would stop every stream to go through it.
        gc.freeze()

    async def _serve(self) -> None:
        beating = asyncio.create_task(self._beat())
        try:
            await super()._serve()
        finally:
            beating.cancel()

    async def _beat(self) -> None:
        """Uvicorn's goes by the wall clock. With that stepped back, gunicorn would kill every worker."""
        while os.getppid() == self.ppid:
            self.notify()  # type: ignore[no-untyped-call]
            await asyncio.sleep(1)
        signal.raise_signal(signal.SIGTERM)


def _allow_many_connections() -> None:
    """A stream takes two sockets, and the usual soft limit is 1,024 files, or 256 on macOS."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
