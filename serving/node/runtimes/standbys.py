"""The keeper's side of its standbys: processes that have loaded a model, and fork replicas of it."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from serving.node import devices
from serving.node.settings import AgentSettings, replica_environment
from serving.protocol.messages import ReplicaSpec, SealedSpec, StandbyReport
from serving.system.files import last_line
from serving.system.processes import KnownProcess, describe_exit, end

# Elsewhere, system libraries start threads that no fork survives.
FORK_IS_SAFE = sys.platform == "linux"
# After a standby has failed, replicas start fresh for so long.
RETRY_S = 600
# If it had loaded, and so was killed.
REPLACE_S = 10
FORK_S = 10
EXIT_NEWS_S = 1


class Standby:
    """None outlives its keeper. The replicas that it forked go on."""

    def __init__(
        self, command: Sequence[str], recipe: ReplicaSpec, log: Path, environment: dict[str, str]
    ) -> None:
        self.loaded_at: float | None = None
        self.failed_at: float | None = None
        self._fault = ""
        self._log = log
        self._settled = asyncio.Event()
        self._forking = asyncio.Lock()
        self._forked: asyncio.Queue[int | None] = asyncio.Queue()
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs, log.open("ab") as output:
            self._child = subprocess.Popen(
                [*command, "--standby", recipe.model_dump_json(include=set(ReplicaSpec.model_fields))],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
        self._process = KnownProcess.of(self._child.pid)

    @property
    def is_due_again(self) -> bool:
        wait_s = REPLACE_S if self.loaded_at else RETRY_S
        return self.failed_at is not None and time.monotonic() > self.failed_at + wait_s

    async def listen(self) -> None:
        try:
            with suppress(OSError):
                while news := await asyncio.get_running_loop().sock_recv(self._socket, 4096):
                    self._hear(json.loads(news))
            code = await asyncio.to_thread(self._child.wait)
            last_words = "" if code < 0 else last_line(self._log)
            self._fault = f"The standby {describe_exit(code)}. {last_words}".strip()
        finally:
            self.failed_at = time.monotonic()
            self._settled.set()
            self._forked.put_nowait(None)
            self._socket.close()

    def dismiss(self) -> None:
        """Blocks. It may be downloading, and deaf to its socket."""
        end([self._process], grace_s=0)

    async def fork(self, descriptors: Sequence[int]) -> int | None:
        """The new process's id. None if the standby has failed."""
        await self._settled.wait()
        # Shielded, or a caller that is cancelled would leave its answer to the next.
        return await asyncio.shield(self._ask(descriptors))

    async def exit_code(self, pid: int) -> int | None:
        try:
            return await asyncio.wait_for(self._exits[pid], EXIT_NEWS_S)
        except (KeyError, TimeoutError):
            return None
        finally:
            self._exits.pop(pid, None)

    def report(self) -> StandbyReport:
        report = StandbyReport(fault=self._fault)
        if self.failed_at is None:
            report.pid, report.ready = self._child.pid, self.loaded_at is not None
            with suppress(psutil.Error):
                memory = psutil.Process(report.pid).memory_full_info()
                report.memory_bytes, report.private_bytes = memory.rss, memory.uss
        return report

    async def _ask(self, descriptors: Sequence[int]) -> int | None:
        async with self._forking:
            try:
                socket.send_fds(self._socket, [b"fork"], descriptors)
                return await asyncio.wait_for(self._forked.get(), FORK_S)
            except OSError:
                await asyncio.to_thread(self.dismiss)
                return None

    def _hear(self, news: dict[str, int]) -> None:
        if "forked" in news:
            self._exits[news["forked"]] = asyncio.get_running_loop().create_future()
            self._forked.put_nowait(news["forked"])
        elif "ended" in news:
            if (waiting := self._exits.get(news["ended"])) and not waiting.done():
                waiting.set_result(news["code"])
        else:
            self.loaded_at = time.time()
            self._settled.set()


class Standbys:
    """Those that the control loop wants kept ready, and those that a start is waiting for."""

    def __init__(self, settings: AgentSettings, tasks: asyncio.TaskGroup) -> None:
        self.ordered: dict[str, SealedSpec] = {}
        self._settings = settings
        self._tasks = tasks
        self._running: dict[str, Standby] = {}

    def for_recipe(self, recipe: ReplicaSpec) -> Standby | None:
        if not FORK_IS_SAFE:
            return None
        name = recipe.setup
        standby = self._running.get(name)
        # One that had loaded was killed, and is worth another try at once.
        if standby is None or standby.is_due_again or (standby.failed_at and standby.loaded_at):
            hidden = devices.selecting([]) if not recipe.gpus and devices.find_gpus() else {}
            log = self._settings.log_folder / f"standby-{name}.log"
            # The empty mark shows that a keeper started it, and whatever it starts.
            environment = replica_environment(self._settings, mark="") | hidden
            standby = Standby(self._settings.engine_command, recipe, log, environment)
            self._running[name] = standby
            self._tasks.create_task(standby.listen())
        return standby

    def keep_only(self, in_use: Iterable[ReplicaSpec]) -> None:
        for name in self._running.keys() - self.ordered.keys() - {each.setup for each in in_use}:
            self._tasks.create_task(asyncio.to_thread(self._running.pop(name).dismiss))
        for order in self.ordered.values():
            standby = self._running.get(order.setup)
            if (standby is None or standby.is_due_again) and self._settings.allows(order):
                # The next start meets the same fault, and reports it.
                with suppress(OSError):
                    self.for_recipe(order)

    def reports(self) -> dict[str, StandbyReport]:
        return {name: standby.report() for name, standby in list(self._running.items())}

    def dismiss_all(self) -> None:
        for standby in self._running.values():
            standby.dismiss()
