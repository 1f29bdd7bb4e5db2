"""The keeper's file of its replicas, from which the next keeper adopts them."""

import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from serving.files import write_private
from serving.orders import Report, StartKind, StartOrder, State
from serving.processes import MARK_VARIABLE, KnownProcess, attached_to, end, marked

logger = logging.getLogger(__name__)

UNRECORDED = "Its node stopped it, because the node's state file was unreadable or did not list it."


class Kept(BaseModel):
    order: StartOrder
    report: Report
    process: KnownProcess | None = None
    mark: str = Field(default_factory=lambda: secrets.token_hex(16))
    # By this host's clock.
    ordered_at: float = 0
    launched_at: float | None = None
    kind: StartKind = StartKind.FRESH
    # Of those that it has to itself.
    gpus_free_before: dict[str, int] = {}


ROSTER = TypeAdapter(list[Kept])


def read(path: Path) -> list[Kept] | None:
    """None if the file is there and cannot be read."""
    try:
        return ROSTER.validate_json(path.read_bytes())
    except FileNotFoundError:
        return []
    except (OSError, ValidationError):
        return None


def load(path: Path, log_folder: Path) -> list[Kept]:
    """The replicas to adopt. One that runs and is not in the file comes back as draining, to be stopped."""
    if (recorded := read(path)) is None:
        logger.error("%s cannot be read. The replicas that it listed are stopped and replaced.", path)
    replicas = {kept.order.replica_id: kept for kept in recorded or ()}
    for name, (process, mark) in _running(log_folder).items():
        if name not in replicas:
            order = StartOrder(replica_id=name, fleet_name="an unknown fleet")
            report = Report(state=State.DRAINING, reason=UNRECORDED, pid=process.pid)
            replicas[name] = Kept(order=order, report=report, process=process, mark=mark)
    return list(replicas.values())


def save(path: Path, replicas: list[Kept]) -> None:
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


def _running(log_folder: Path) -> dict[str, tuple[KnownProcess, str]]:
    """By the name of its log, a process that a keeper started, with its mark. Its session's leader if any."""
    found = {}
    for log, processes in attached_to(log_folder, 2).items():
        for process in processes:
            with suppress(psutil.Error, OSError):
                name, mark = Path(log).stem, psutil.Process(process.pid).environ().get(MARK_VARIABLE)
                if os.getsid(process.pid) == process.pid or (mark is not None and name not in found):
                    found[name] = process, mark or ""
    return found
