"""Processes remembered by id and start time, so that a reused id is never signalled."""

import ctypes
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

POLL_S = 0.05
KILL_WAIT_S = 10
PR_SET_PDEATHSIG = 1
# A replica's children inherit it, also those that leave its session and outlive it.
MARK_VARIABLE = "FLEETOPS_REPLICA"
# The state file of the keeper that started a replica or a standby.
ROSTER_VARIABLE = "FLEETOPS_ROSTER"


@dataclass(frozen=True)
class KnownProcess:
    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "KnownProcess":
        return cls(pid, _birth(pid) or "already gone")

    def is_running(self) -> bool:
        return self.pid > 1 and _birth(self.pid) == self.birth

    def send(self, number: signal.Signals) -> None:
        if self.is_running():
            with suppress(psutil.Error):
                psutil.Process(self.pid).send_signal(number)

    def environment(self) -> dict[str, str]:
        with suppress(psutil.Error, OSError):
            return psutil.Process(self.pid).environ() if self.is_running() else {}
        return {}

    def file_at(self, descriptor: int) -> Path | None:
        with suppress(psutil.Error, OSError):
            files = psutil.Process(self.pid).open_files() if self.is_running() else []
            return next((Path(file.path) for file in files if file.fd == descriptor), None)
        return None


def session_of(leader_pid: int) -> list[KnownProcess]:
    """A process that was started in a session of its own, and what it forked.

    Only for a leader that is running or has just been reaped: later its id may be another's.
    """
    members = []
    for pid in psutil.pids() if leader_pid > 1 else ():
        with suppress(OSError):
            if pid > 1 and os.getsid(pid) == leader_pid:
                members.append(KnownProcess.of(pid))
    return members


def marked(mark: str) -> list[KnownProcess]:
    """Those whose environment has this random word, which only their own starter gives out."""
    found = []
    for pid in psutil.pids() if mark else ():
        with suppress(psutil.Error, OSError):
            if pid > 1 and psutil.Process(pid).environ().get(MARK_VARIABLE) == mark:
                found.append(KnownProcess.of(pid))
    return found


def attached_to(folder: Path, descriptor: int, mode: str) -> dict[str, list[KnownProcess]]:
    """By the file's name, this user's other processes that have a file of the folder as that descriptor."""
    found: dict[str, list[KnownProcess]] = {}
    folder = folder.resolve()
    for pid in set(psutil.pids()) - {0, 1, os.getpid()}:
        with suppress(psutil.Error, OSError):
            known, process = KnownProcess.of(pid), psutil.Process(pid)
            for file in process.open_files() if process.uids().real == os.getuid() else ():
                # Only Linux tells the mode.
                is_alike = (file.fd, getattr(file, "mode", mode)) == (descriptor, mode)
                if is_alike and Path(file.path).parent == folder:
                    found.setdefault(Path(file.path).name, []).append(known)
    return found


def is_another_sites(state_file: Path, own: Path) -> bool:
    """Whether `state_file` exists, in another folder than this site's own."""
    with suppress(OSError):
        return state_file.exists() and not state_file.parent.samefile(own.parent)
    return False


def end(
    processes: Sequence[KnownProcess], grace_s: float, hurried: Callable[[], bool] = bool
) -> set[KnownProcess]:
    """Ask processes and their sessions to stop, and kill what is left after the grace or when hurried."""
    family = set(processes)
    kill_at = time.monotonic() + grace_s
    ask_at = 0.0
    while (now := time.monotonic()) < kill_at + KILL_WAIT_S:
        overdue = now >= kill_at or hurried()
        # Repeated, because a process that has only just forked can miss a signal.
        if overdue or now >= ask_at:
            for leader in filter(KnownProcess.is_running, processes):
                family.update(session_of(leader.pid))
            for member in family:
                member.send(signal.SIGKILL if overdue else signal.SIGTERM)
            ask_at = now + 2
        if not any(member.is_running() for member in family):
            break
        time.sleep(POLL_S)
    return family


def die_with_parent() -> None:
    """On Linux. What this process forks does not inherit it."""
    if psutil.LINUX:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"


def _birth(pid: int) -> str | None:
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        if not psutil.LINUX:
            return str(process.create_time())
        # On Linux create_time moves when the clock is stepped; ticks since boot do not.
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}+{ticks}"
    except (psutil.Error, OSError, IndexError):
        return None
