"""Starting, restarting and stopping the own processes of `up` or `node`."""

import os
import subprocess
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from fleetops.home import Home
from fleetops.supervisor.programs import Program
from serving.files import last_line, rotate, write_private
from serving.processes import KnownProcess, describe_exit, end, session_of

RECORD = TypeAdapter(dict[str, KnownProcess])
# A child that dies sooner than this is restarted more slowly each time.
SETTLED_S = 30
MAX_BACK_OFF_S = 30
TICK_S = 0.2
STOP_S = 10


@dataclass
class Child:
    program: Program
    process: subprocess.Popen[bytes]
    started_at: float
    back_off_s: float
    restart_at: float | None = None


class Children:
    """Begins with those that a killed `up` left running, which are on record in the home."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._record = home.run / "processes.json"
        self._children: dict[str, Child] = {}
        self._orphans: dict[str, list[KnownProcess]] = {}
        try:
            self._known = RECORD.validate_json(self._record.read_bytes())
        except (FileNotFoundError, ValidationError):
            self._known = {}

    def running(self) -> list[str]:
        return [name for name, process in self._known.items() if process.is_running()]

    def start(self, program: Program, back_off_s: float = 0) -> None:
        with (self._home.logs / f"{program.name}.log").open("ab") as log:
            process = subprocess.Popen(
                program.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=os.environ | program.environment,
                pass_fds=program.shared_fds,
                # Out of reach of the terminal's Ctrl-C: `up` stops them in order.
                start_new_session=True,
            )
        self._children[program.name] = Child(program, process, time.monotonic(), back_off_s)
        self._known[program.name] = KnownProcess.of(process.pid)
        write_private(self._record, RECORD.dump_json(self._known))

    def restart_the_dead(self) -> list[str]:
        """Returns a line for each death that is news."""
        news = []
        now = time.monotonic()
        for name, child in list(self._children.items()):
            rotate(log := self._home.logs / f"{name}.log")
            if child.restart_at is None and (code := child.process.poll()) is not None:
                # Gunicorn's workers outlive it while they finish their requests.
                self._orphans.setdefault(name, []).extend(session_of(child.process.pid))
                back_off_s = 0 if now - child.started_at > SETTLED_S else child.back_off_s
                child.restart_at = now + back_off_s
                child.back_off_s = min(MAX_BACK_OFF_S, max(1, 2 * back_off_s))
                last_words = f" ({last_line(log)})" if code > 0 else ""
                news.append(f"The {name} process {describe_exit(code)}{last_words}; restarting it. See {log}")
            if child.restart_at is not None and now >= child.restart_at:
                self.start(child.program, child.back_off_s)
        return news

    def stop(self, names: Iterable[str], grace_s: float, hurried: Callable[[], bool]) -> None:
        stopping = [name for name in names if name in self._known]
        orphans = [orphan for name in stopping for orphan in self._orphans.pop(name, [])]
        end([self._known[name] for name in stopping] + orphans, grace_s, hurried)
        for name in stopping:
            if child := self._children.pop(name, None):
                child.process.poll()
