"""The process of a replica that this node launches: fresh, forked from a standby, or a fleet's command."""

import asyncio
import os
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from serving.node import devices, logs
from serving.node.runtimes.standbys import Standby
from serving.node.settings import PYTHON, AgentSettings, replica_environment
from serving.node.state_file import SavedReplica
from serving.protocol.messages import LaunchConfig, StartKind
from serving.system.processes import KnownProcess, describe_exit, end, marked, session_of

LINES_REPORTED = 20
POLL_S = 0.1
# What a device may still hold, beyond what it did before the replica.
GPU_SLACK_BYTES = 2**29


class CannotLaunch(Exception):
    pass


class ReplicaProcess:
    def __init__(self, kept: SavedReplica, settings: AgentSettings) -> None:
        self._kept = kept
        self._settings = settings
        self._log = settings.log_folder / f"{kept.order.replica_id}.log"
        self._child: subprocess.Popen[bytes] | None = None
        self._standby: Standby | None = None
        self._left_behind: list[KnownProcess] = []

    async def launch(
        self, standby: Standby | None, replicas: int, record: Callable[[], OSError | None]
    ) -> bool:
        """False if the standby could not fork it, and nothing was started."""
        kept, order = self._kept, self._kept.order
        chosen = await asyncio.to_thread(self._take_gpus)
        kept.launched_at = kept.launched_at or time.time()
        kept.kind = StartKind.FORKED if standby and standby.loaded_at else StartKind.FRESH
        # The process waits for its Launch, so that one that was never recorded never runs.
        read_end, write_end = os.pipe()
        with ExitStack() as opened:
            opened.callback(os.close, read_end)
            to_process = opened.enter_context(os.fdopen(write_end, "wb"))
            log = opened.enter_context(self._log.open("ab"))
            # Bound here, so that the port is known and cannot be taken. It listens once it has loaded.
            listener = opened.enter_context(_bound(self._settings.address))
            if standby:
                if (pid := await standby.fork([read_end, log.fileno(), listener.fileno()])) is None:
                    return False
                self._standby = standby
            else:
                self._child = subprocess.Popen(  # noqa: ASYNC220
                    (*PYTHON, "serving.node.runtimes.auth_proxy")
                    if order.command
                    else self._settings.engine_command,
                    stdin=read_end,
                    stdout=log,
                    stderr=log,
                    env=replica_environment(self._settings, kept.mark) | chosen,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
                pid = self._child.pid
            host = self._settings.address
            kept.process, kept.report.pid = KnownProcess.of(pid), pid
            kept.report.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
            if error := record():
                raise CannotLaunch(f"Its node cannot write to its disk: {error.strerror}.")
            launch = LaunchConfig(
                order=order, socket_fd=listener.fileno(), replicas=replicas, environment=chosen
            )
            to_process.write(launch.model_dump_json().encode())
        return True

    async def exited(self) -> str:
        """Wait for the process to end by itself, and say why it did."""
        seen_running = False
        # Polled, because an adopted process is not this one's child.
        while (process := self._kept.process) is None or process.is_running():
            seen_running = True
            await asyncio.sleep(POLL_S)
        if seen_running:
            self._left_behind = session_of(process.pid)
        code = await self._exit_code()
        last_words = "" if code is not None and code < 0 else "".join(self.last_lines().splitlines()[-1:])
        # What a command says while it serves could hold a prompt.
        if self._kept.order.command and self._kept.report.first_answer_at:
            last_words = f"Its log is {self._log}."
        return f"Its process {'ended' if code is None else describe_exit(code)}. {last_words}".strip()

    async def stop(self) -> None:
        kept, patience = self._kept, self._settings.patience
        if kept.process is None:
            return
        family = [kept.process, *self._left_behind, *await asyncio.to_thread(marked, kept.mark)]
        ended = await asyncio.to_thread(end, family, patience.stop_s)
        await self._exit_code()
        give_up_at = time.monotonic() + patience.gpu_memory_s
        while time.monotonic() < give_up_at and await asyncio.to_thread(self._holds_a_gpu, ended):  # noqa: ASYNC110
            await asyncio.sleep(POLL_S)

    def last_lines(self) -> str:
        return logs.tail(self._log, LINES_REPORTED, [self._kept.order.key])

    async def _exit_code(self) -> int | None:
        if self._child:
            # One that is stuck in a driver outlasts even SIGKILL.
            with suppress(subprocess.TimeoutExpired):
                return await asyncio.to_thread(self._child.wait, 1)
        pid = self._kept.report.pid
        return await self._standby.exit_code(pid) if self._standby and pid else None

    def _take_gpus(self) -> dict[str, str]:
        """The environment in which it sees its own, and no others."""
        kept, gpus = self._kept, {gpu.id: gpu for gpu in devices.find_gpus()}
        if gone := set(kept.order.gpu_ids) - gpus.keys():
            raise CannotLaunch(f"Its node no longer has {min(gone)}.")
        own = [gpus[gpu_id] for gpu_id in kept.order.gpu_ids]
        kept.report.device = own[0].name if own else "CPU"
        if kept.order.granted_bytes is None:
            kept.gpus_free_before = {gpu.id: gpu.free_bytes for gpu in own}
        return devices.selecting(own) if gpus else {}

    def _holds_a_gpu(self, ended: set[KnownProcess]) -> bool:
        if devices.users_of(self._kept.order.gpu_ids) & {process.pid for process in ended}:
            return True
        # In a container, the driver knows a process by another id.
        before = self._kept.gpus_free_before
        return bool(before) and any(
            gpu.free_bytes < before.get(gpu.id, 0) - GPU_SLACK_BYTES for gpu in devices.find_gpus()
        )


def _bound(address: str) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        listener.bind((address, 0))
    except OSError:
        # The routers know this host by an address that is translated on the way.
        listener.bind(("", 0))
    return listener
