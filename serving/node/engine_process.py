"""The process of a replica that this node launches."""

import asyncio
import os
import socket
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from serving.files import last_line
from serving.node.roster import Kept
from serving.orders import Launch
from serving.processes import KnownProcess, describe_exit, end
from serving.weights import ModelSource

SITE_SECRETS = ("REDIS_URL", "DATABASE_URL")
LOGS_KEPT = 200
POLL_S = 0.1


class EngineProcess:
    def __init__(self, kept: Kept, log_folder: Path) -> None:
        self._kept = kept
        self._log = log_folder / f"{kept.order.replica_id}.log"
        self._child: subprocess.Popen[bytes] | None = None

    def launch(
        self, command: Sequence[str], model: ModelSource, replicas: int, record: Callable[[], None]
    ) -> None:
        kept = self._kept
        self._remove_old_logs()
        # Bound here, so that the port is known and cannot be taken. The engine listens once it has loaded.
        with socket.socket() as listener, self._log.open("ab") as log:
            listener.bind(("127.0.0.1", 0))
            self._child = child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={name: value for name, value in os.environ.items() if name not in SITE_SECRETS},
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            assert child.stdin
            kept.process = KnownProcess.of(child.pid)
            kept.report.pid = child.pid
            kept.report.url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            launch = Launch(
                name=kept.order.fleet_name,
                model=model,
                slots=kept.order.slots,
                socket_fd=listener.fileno(),
                ordinal=kept.ordinal,
                task=kept.order.task,
                kv_cache_bytes=kept.order.kv_cache_bytes,
                replicas=replicas,
            )
            with suppress(BrokenPipeError), child.stdin:
                record()
                child.stdin.write(launch.model_dump_json().encode())

    async def exited(self) -> str:
        """Wait for the process to end by itself, and say why it did."""
        # Polled, because an adopted process is not this one's child.
        while self._kept.process is None or self._kept.process.is_running():  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)
        code = await asyncio.to_thread(self._child.wait) if self._child else None
        last_words = "" if code is not None and code < 0 else last_line(self._log)
        return f"Its process {'ended' if code is None else describe_exit(code)}. {last_words}".strip()

    async def stop(self, grace_s: float) -> None:
        if self._kept.process:
            await asyncio.to_thread(end, [self._kept.process], grace_s)
        if self._child:
            await asyncio.to_thread(self._child.wait)

    def _remove_old_logs(self) -> None:
        logs = sorted(self._log.parent.glob("*.log"), key=lambda log: log.stat().st_mtime)
        for log in logs[:-LOGS_KEPT]:
            log.unlink()
