"""The file in which the node agent saves its replicas, so that the next agent can adopt them."""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from serving.protocol.messages import ReplicaReport, ReplicaState, StartCommand, StartKind
from serving.system import processes
from serving.system.files import write_private
from serving.system.processes import KnownProcess

logger = logging.getLogger(__name__)

NOT_IN_STATE_FILE = "Its node stopped it, because the node's state file was unreadable or did not list it."


class SavedReplica(BaseModel, populate_by_name=True):
    """One entry of the file. An upgrade reads the last version's file, so the stored names cannot change."""

    spec: StartCommand = Field(alias="order")
    report: ReplicaReport
    process: KnownProcess | None = None
    # Set in the environment of the replica's processes, so that all of them can be found.
    tag: str = Field(alias="mark", default_factory=lambda: secrets.token_hex(16))
    # By this host's clock.
    ordered_at: float = 0
    launched_at: float | None = None
    kind: StartKind = StartKind.FRESH
    # Free bytes before its start, on each GPU that it does not share.
    gpus_free_before: dict[str, int] = {}


SCHEMA = TypeAdapter(list[SavedReplica])


def read(path: Path) -> list[SavedReplica] | None:
    """Returns None if the file exists and cannot be read."""
    try:
        return SCHEMA.validate_json(path.read_bytes())
    except FileNotFoundError:
        return []
    except (OSError, ValidationError):
        return None


def load(path: Path, log_folder: Path) -> list[SavedReplica]:
    """Returns the replicas to adopt. One that runs but is not in the file is returned as draining."""
    if (saved := read(path)) is None:
        logger.error("%s cannot be read. The replicas that it listed are stopped and replaced.", path)
    elif any(each.process and _belongs_to_another_site(each.process, path, log_folder) for each in saved):
        logger.warning("%s was copied from another site. That site's replicas are left alone.", path)
        saved = []
    replicas = {replica.spec.replica_id: replica for replica in saved or ()}
    for name, (process, tag) in _find_running(path, log_folder).items():
        if name not in replicas:
            # The command is never run. It selects a runtime that can stop any process.
            spec = StartCommand(replica_id=name, fleet_name="an unknown fleet", command=["unknown"])
            report = ReplicaReport(state=ReplicaState.DRAINING, reason=NOT_IN_STATE_FILE, pid=process.pid)
            replicas[name] = SavedReplica(spec=spec, report=report, process=process, tag=tag)
    return list(replicas.values())


def save(path: Path, replicas: list[SavedReplica]) -> None:
    write_private(path, SCHEMA.dump_json(replicas, by_alias=True))


def stop_all(path: Path, log_folder: Path, grace_s: float, forced: Callable[[], bool] = bool) -> None:
    """Stops the replicas of an agent that has exited. The agent itself leaves them for its successor."""
    running = []
    for replica in load(path, log_folder):
        if replica.process:
            running += [replica.process, *processes.tagged(replica.tag)]
    processes.terminate(running, grace_s, forced)
    path.unlink(missing_ok=True)


def _find_running(path: Path, log_folder: Path) -> dict[str, tuple[KnownProcess, str]]:
    """Finds this site's replicas and standbys by their open logs. Gives each one's process and tag."""
    found = {}
    for log, writers in processes.with_open_file(log_folder, 2, "a").items():
        for process in writers:
            # Any process can write to a log. Only the tag shows that an agent started it.
            tag = process.environment().get(processes.TAG_VARIABLE)
            if tag is not None and not _belongs_to_another_site(process, path, log_folder):
                with suppress(OSError):
                    # The session's leader may have lost its own tag, as by changing its process title.
                    session = os.getsid(process.pid)
                    leader = next((each for each in writers if each.pid == session), process)
                    if leader.pid == session or Path(log).stem not in found:
                        found[Path(log).stem] = leader, tag
    return found


def _belongs_to_another_site(process: KnownProcess, path: Path, log_folder: Path) -> bool:
    if its_file := process.environment().get(processes.STATE_FILE_VARIABLE):
        return processes.is_in_another_home(Path(its_file), path)
    # In every home, the state file has the same path relative to the logs.
    log = process.file_at(2)
    return bool(log and processes.is_in_another_home(log.parent / os.path.relpath(path, log_folder), path))
