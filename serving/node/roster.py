"""The keeper's file of its replicas, from which the next keeper adopts them."""

from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from serving.files import write_private
from serving.orders import Report, StartOrder
from serving.processes import KnownProcess, end


class Kept(BaseModel):
    order: StartOrder
    report: Report
    ordinal: int = 0
    process: KnownProcess | None = None


ROSTER = TypeAdapter(list[Kept])


def load(path: Path) -> list[Kept]:
    try:
        return ROSTER.validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return []


def save(path: Path, replicas: list[Kept]) -> None:
    write_private(path, ROSTER.dump_json(replicas))


def stop_all(path: Path, grace_s: float, hurried: Callable[[], bool] = bool) -> None:
    """End the replicas of a keeper that has exited. A keeper itself leaves them for its successor."""
    end([kept.process for kept in load(path) if kept.process], grace_s, hurried)
    path.unlink(missing_ok=True)
