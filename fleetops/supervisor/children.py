"""Starts, restarts, replaces and stops the child processes of `up`, `web`, `control` or `node`."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fleetops.home import Home
from fleetops.supervisor.programs import Program
from fleetops.supervisor.signals import say
from serving.system import processes
from serving.system.allocator import limit_fragmentation
from serving.system.files import last_line, rotate, write_private
from serving.system.processes import KnownProcess

logger = logging.getLogger(__name__)

PROCESS_FILE = TypeAdapter(dict[str, KnownProcess])
# A child that dies sooner than this after its start is restarted with an exponential back-off.
STABLE_S = 30
MAX_BACK_OFF_S = 30
TICK_S = 0.2
STOP_S = 10
REPLACEMENT_TIMEOUT_S = 120


@dataclass
class Child:
    program: Program
    process: subprocess.Popen[bytes]
    started_at: float
    back_off_s: float
    restart_at: float | None = None


class Children:
    """A supervisor's children. At first they are those that a killed supervisor left, by its process file."""

    def __init__(self, home: Home, tier: str = "") -> None:
        """The children of a tier (`web` or `control`) share its standard error. Others each have a log."""
        limit_fragmentation()
        self._logs = None if tier else home.logs
        self._file = home.run / f"{tier or 'processes'}.json"
        self._children: dict[str, Child] = {}
        # Each child's standard input is an empty file here, by which it is found if the process file is
        # lost. It is open for writing too, which tells a child from a process that only reads the file.
        self._stdin_folder = self._file.with_suffix(".stdin")
        self._stdin_folder.mkdir(mode=0o700, exist_ok=True)
        self._orphans = processes.with_open_file(self._stdin_folder, 0, "r+")
        # Replaced children that are finishing their requests, as "NAME PID".
        self._draining: dict[str, Child] = {}
        self._known: dict[str, KnownProcess] = {}
        try:
            if self._file.exists():
                self._known = PROCESS_FILE.validate_json(self._file.read_bytes())
        except (OSError, ValidationError):
            say(f"{self._file} cannot be read. The last run's processes are found by their open files.")
        if any(map(self._belongs_to_another_site, self._known.values())):
            say(f"{home.path} is a copy of another site's folder. That site's processes are left alone.")
            self._known = {}

    def running(self) -> list[str]:
        orphans = ((name, each) for name, found in self._orphans.items() for each in found)
        return sorted({name for name, process in (*self._known.items(), *orphans) if process.is_running()})

    def where_logged(self, name: str) -> str:
        return f"See {log}" if (log := self._log_of(name)) else "See the lines above."

    def start(self, program: Program, back_off_s: float = 0) -> None:
        log = self._log_of(program.name)
        (stdin_file := self._stdin_folder / program.name).touch()
        with stdin_file.open("r+b") as stdin, log.open("ab") if log else nullcontext() as output:
            process = subprocess.Popen(
                program.command,
                stdin=stdin,
                stdout=output if program.logs_to_stdout else subprocess.DEVNULL,
                stderr=output,
                env=os.environ | program.environment,
                pass_fds=program.shared_fds,
                # So that the terminal's Ctrl-C reaches only the supervisor, which stops them in order.
                start_new_session=True,
            )
        self._children[program.name] = Child(program, process, time.monotonic(), back_off_s)
        self._known[program.name] = KnownProcess.of(process.pid)
        self._save()

    def tick(self) -> None:
        """One turn of a supervisor's loop: rotates logs, restarts children that have died, and pauses."""
        for name, child in list(self._children.items()):
            if log := self._log_of(name):
                rotate(log)
            self._restart_if_dead(name, child)
        for name, child in list(self._draining.items()):
            if child.process.poll() is not None:
                del self._draining[name], self._known[name]
        time.sleep(TICK_S)

    def replace(self, program: Program, is_ready: Callable[[int], bool], give_up: Callable[[], bool]) -> bool:
        """Starts a new process. The old one is stopped once the new one is ready, and otherwise stays."""
        name, old = program.name, self._children[program.name]
        old_name = f"{name} {old.process.pid}"
        self._known[old_name] = self._known[name]
        self.start(program)
        new, deadline = self._children[name].process, time.monotonic() + REPLACEMENT_TIMEOUT_S
        while new.poll() is None and time.monotonic() < deadline and not give_up():
            if is_ready(new.pid):
                self._draining[old_name] = old
                self._known[old_name].send(signal.SIGTERM)
                return True
            time.sleep(TICK_S)
        processes.terminate([self._known[name]], STOP_S)
        new.poll()
        self._children[name], self._known[name] = old, self._known.pop(old_name)
        self._save()
        return False

    def stop(self, names: Collection[str], grace_s: float, forced: Callable[[], bool]) -> None:
        stopping = [name for name in self._known if name.partition(" ")[0] in names]
        orphans = [orphan for name in names for orphan in self._orphans.pop(name, [])]
        processes.terminate([self._known[name] for name in stopping] + orphans, grace_s, forced)
        for name in stopping:
            del self._known[name]
            if child := self._children.pop(name, None) or self._draining.pop(name, None):
                child.process.poll()

    def stop_all(self, grace_s: float, forced: Callable[[], bool], but: str = "") -> None:
        """Goes by no list of names, because an earlier version may have left children that this one lacks."""
        names = {name.partition(" ")[0] for name in (*self._known, *self._orphans)}
        self.stop(names - {but}, grace_s, forced)

    def _restart_if_dead(self, name: str, child: Child) -> None:
        now, log = time.monotonic(), self._log_of(name)
        if child.restart_at is None and (code := child.process.poll()) is not None:
            # Gunicorn's workers outlive it while they finish their requests.
            self._orphans.setdefault(name, []).extend(processes.session_of(child.process.pid))
            back_off_s = 0 if now - child.started_at > STABLE_S else child.back_off_s
            child.restart_at = now + back_off_s
            child.back_off_s = min(MAX_BACK_OFF_S, max(1, 2 * back_off_s))
            ending = processes.describe_exit(code) + (f" ({last_line(log)})" if log and code > 0 else "")
            say(f"The {name} process {ending}; restarting it. {self.where_logged(name)}")
        if child.restart_at is not None and now >= child.restart_at:
            self.start(child.program, child.back_off_s)

    def _belongs_to_another_site(self, process: KnownProcess) -> bool:
        # A child's standard input and its log are in the home of the site that started it.
        stdin, log = process.file_at(0), self._logs and process.file_at(2)
        folders = (stdin and stdin.parent.parent, log and log.parent.parent / self._file.parent.name)
        return any(processes.is_in_another_home(run / self._file.name, self._file) for run in folders if run)

    def _log_of(self, name: str) -> Path | None:
        return self._logs and self._logs / f"{name}.log"

    def _save(self) -> None:
        try:
            write_private(self._file, PROCESS_FILE.dump_json(self._known))
        except OSError as error:
            # A full disk must not stop the site.
            logger.error("Cannot write the process file %s: %s", self._file, error.strerror)
