"""The keeper's file of its replicas, from which the next keeper adopts them."""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from serving.protocol.messages import ReplicaReport, ReplicaState, StartCommand, StartKind
from serving.system.files import write_private
from serving.system.processes import (
    MARK_VARIABLE,
    ROSTER_VARIABLE,
    KnownProcess,
    attached_to,
    end,
    is_another_sites,
    marked,
)

logger = logging.getLogger(__name__)

UNRECORDED = "Its node stopped it, because the node's state file was unreadable or did not list it."


class SavedReplica(BaseModel):
    order: StartCommand
    report: ReplicaReport
    process: KnownProcess | None = None
    mark: str = Field(default_factory=lambda: secrets.token_hex(16))
    # By this host's clock.
    ordered_at: float = 0
    launched_at: float | None = None
    kind: StartKind = StartKind.FRESH
    # Of those that it has to itself.
    gpus_free_before: dict[str, int] = {}


ROSTER = TypeAdapter(list[SavedReplica])


def read(path: Path) -> list[SavedReplica] | None:
    """None if the file is there and cannot be read."""
    try:
        return ROSTER.validate_json(path.read_bytes())
    except FileNotFoundError:
        return []
    except (OSError, ValidationError):
        return None


def load(path: Path, log_folder: Path) -> list[SavedReplica]:
    """The replicas to adopt. One that runs and is not in the file comes back as draining, to be stopped."""
    if (recorded := read(path)) is None:
        logger.error("%s cannot be read. The replicas that it listed are stopped and replaced.", path)
    elif any(kept.process and _is_another_keepers(kept.process, path, log_folder) for kept in recorded):
        logger.warning("%s was copied from another site. That site's replicas are left alone.", path)
        recorded = []
    replicas = {kept.order.replica_id: kept for kept in recorded or ()}
    for name, (process, mark) in _running(path, log_folder).items():
        if name not in replicas:
            order = StartCommand(replica_id=name, fleet_name="an unknown fleet")
            report = ReplicaReport(state=ReplicaState.DRAINING, reason=UNRECORDED, pid=process.pid)
            replicas[name] = SavedReplica(order=order, report=report, process=process, mark=mark)
    return list(replicas.values())


def save(path: Path, replicas: list[SavedReplica]) -> None:
    write_private(path, ROSTER.dump_json(replicas))


def stop_all(path: Path, log_folder: Path, grace_s: float, hurried: Callable[[], bool] = bool) -> None:
    """End the replicas of a keeper that has exited. A keeper itself leaves them for its successor."""
    replicas = load(path, log_folder)
    end(
        [each for kept in replicas if kept.process for each in (kept.process, *marked(kept.mark))],
        grace_s,
        hurried,
    )
    path.unlink(missing_ok=True)


def _running(path: Path, log_folder: Path) -> dict[str, tuple[KnownProcess, str]]:
    """By the name of its log, a process that this site's keeper started, with its mark."""
    found = {}
    for log, writers in attached_to(log_folder, 2, "a").items():
        for process in writers:
            # Anything can write to a log, so only the mark shows who started it.
            mark = process.environment().get(MARK_VARIABLE)
            if mark is not None and not _is_another_keepers(process, path, log_folder):
                with suppress(OSError):
                    # The session's leader may have lost its own mark, as by changing its title.
                    session = os.getsid(process.pid)
                    leader = next((each for each in writers if each.pid == session), process)
                    if leader.pid == session or Path(log).stem not in found:
                        found[Path(log).stem] = leader, mark
    return found


def _is_another_keepers(process: KnownProcess, path: Path, log_folder: Path) -> bool:
    if named := process.environment().get(ROSTER_VARIABLE):
        return is_another_sites(Path(named), path)
    # Every home has its state file at the same place, seen from its logs.
    log = process.file_at(2)
    return log is not None and is_another_sites(log.parent / os.path.relpath(path, log_folder), path)
