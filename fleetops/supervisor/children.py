"""Starting, restarting, replacing and stopping the own processes of `up`, `web`, `control` or `node`."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from fleetops.home import Home
from fleetops.supervisor.programs import Program
from fleetops.supervisor.signals import say
from serving.system.allocator import keep_large_blocks_apart
from serving.system.files import last_line, rotate, write_private
from serving.system.processes import (
    KnownProcess,
    attached_to,
    describe_exit,
    end,
    is_another_sites,
    session_of,
)

logger = logging.getLogger(__name__)

RECORD = TypeAdapter(dict[str, KnownProcess])
# A child that dies sooner than this is restarted more slowly each time.
SETTLED_S = 30
MAX_BACK_OFF_S = 30
TICK_S = 0.2
STOP_S = 10
REPLACEMENT_S = 120


@dataclass
class Child:
    program: Program
    process: subprocess.Popen[bytes]
    started_at: float
    back_off_s: float
    restart_at: float | None = None


class Children:
    """Begins with those that a killed supervisor left running, which are on record in the home."""

    def __init__(self, home: Home, tier: str = "") -> None:
        """A tier's children share its standard error, and the others have a log each."""
        # Their parent outlives them all.
        keep_large_blocks_apart()
        self._logs = None if tier else home.logs
        self._record = home.run / f"{tier or 'processes'}.json"
        self._children: dict[str, Child] = {}
        # Each child's standard input is an empty file here, by which it is found if the record is lost.
        # It is open for writing too, which sets a child apart from anything that only reads the file.
        self._inputs = self._record.with_suffix(".stdin")
        self._inputs.mkdir(mode=0o700, exist_ok=True)
        self._orphans = attached_to(self._inputs, 0, "r+")
        # By the name under which each is known while it drains.
        self._replaced: dict[str, Child] = {}
        try:
            self._known = RECORD.validate_json(self._record.read_bytes())
        except FileNotFoundError:
            self._known = {}
        except (OSError, ValidationError):
            say(f"{self._record} cannot be read. The last run's processes are found by their open files.")
            self._known = {}
        if any(map(self._is_another_sites, self._known.values())):
            say(f"{home.path} is a copy of another site's folder. That site's processes are left alone.")
            self._known = {}

    def running(self) -> list[str]:
        orphans = ((name, each) for name, found in self._orphans.items() for each in found)
        return sorted({name for name, process in (*self._known.items(), *orphans) if process.is_running()})

    def where_logged(self, name: str) -> str:
        return f"See {log}" if (log := self._log_of(name)) else "See the lines above."

    def start(self, program: Program, back_off_s: float = 0) -> None:
        with ExitStack() as opened:
            log = self._log_of(program.name)
            output = opened.enter_context(log.open("ab")) if log else None
            (stdin := self._inputs / program.name).touch()
            process = subprocess.Popen(
                program.command,
                stdin=opened.enter_context(stdin.open("r+b")),
                stdout=output if program.logs_to_stdout else subprocess.DEVNULL,
                stderr=output,
                env=os.environ | program.environment,
                pass_fds=program.shared_fds,
                # Out of reach of the terminal's Ctrl-C: the supervisor stops them in order.
                start_new_session=True,
            )
        self._children[program.name] = Child(program, process, time.monotonic(), back_off_s)
        self._known[program.name] = KnownProcess.of(process.pid)
        self._save()

    def tend(self) -> None:
        for name, child in list(self._children.items()):
            self._restart_if_dead(name, child)
        for name, child in list(self._replaced.items()):
            if child.process.poll() is not None:
                del self._replaced[name], self._known[name]

    def replace(self, program: Program, is_ready: Callable[[int], bool], give_up: Callable[[], bool]) -> bool:
        """The old process is told to stop only once the new one is ready. If that never is, the old stays."""
        name, old = program.name, self._children[program.name]
        former = f"{name} {old.process.pid}"
        self._known[former] = self._known[name]
        self.start(program)
        new, give_up_at = self._children[name].process, time.monotonic() + REPLACEMENT_S
        while new.poll() is None and time.monotonic() < give_up_at and not give_up():
            if is_ready(new.pid):
                self._replaced[former] = old
                self._known[former].send(signal.SIGTERM)
                return True
            time.sleep(TICK_S)
        end([self._known[name]], STOP_S)
        new.poll()
        self._children[name], self._known[name] = old, self._known.pop(former)
        self._save()
        return False

    def stop(self, names: Collection[str], grace_s: float, hurried: Callable[[], bool]) -> None:
        stopping = [name for name in self._known if name.partition(" ")[0] in names]
        orphans = [orphan for name in names for orphan in self._orphans.pop(name, [])]
        end([self._known[name] for name in stopping] + orphans, grace_s, hurried)
        for name in stopping:
            del self._known[name]
            if child := self._children.pop(name, None) or self._replaced.pop(name, None):
                child.process.poll()

    def _restart_if_dead(self, name: str, child: Child) -> None:
        now = time.monotonic()
        if log := self._log_of(name):
            rotate(log)
        if child.restart_at is None and (code := child.process.poll()) is not None:
            # Gunicorn's workers outlive it while they finish their requests.
            self._orphans.setdefault(name, []).extend(session_of(child.process.pid))
            back_off_s = 0 if now - child.started_at > SETTLED_S else child.back_off_s
            child.restart_at = now + back_off_s
            child.back_off_s = min(MAX_BACK_OFF_S, max(1, 2 * back_off_s))
            ending = describe_exit(code) + (f" ({last_line(log)})" if log and code > 0 else "")
            say(f"The {name} process {ending}; restarting it. {self.where_logged(name)}")
        if child.restart_at is not None and now >= child.restart_at:
            self.start(child.program, child.back_off_s)

    def _is_another_sites(self, process: KnownProcess) -> bool:
        """Its input and its log lie in the home of the site that started it."""
        stdin, log = process.file_at(0), self._logs and process.file_at(2)
        folders = (stdin and stdin.parent.parent, log and log.parent.parent / self._record.parent.name)
        return any(is_another_sites(each / self._record.name, self._record) for each in folders if each)

    def _log_of(self, name: str) -> Path | None:
        return self._logs and self._logs / f"{name}.log"

    def _save(self) -> None:
        try:
            write_private(self._record, RECORD.dump_json(self._known))
        except OSError as error:
            # A full disk must not stop the site.
            logger.error("Cannot note the processes in %s: %s", self._record, error.strerror)
