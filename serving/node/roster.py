"""The keeper's file of its replicas, from which the next keeper adopts them."""

import secrets
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from serving.files import write_private
from serving.orders import Report, StartKind, StartOrder
from serving.processes import KnownProcess, end, marked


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


def load(path: Path) -> list[Kept]:
    try:
        return ROSTER.validate_json(path.read_bytes())
    except (FileNotFoundError, ValidationError):
        return []


def save(path: Path, replicas: list[Kept]) -> None:
    write_private(path, ROSTER.dump_json(replicas))


def stop_all(path: Path, grace_s: float, hurried: Callable[[], bool] = bool) -> None:
    """End the replicas of a keeper that has exited. A keeper itself leaves them for its successor."""
    end(
        [each for kept in load(path) if kept.process for each in (kept.process, *marked(kept.mark))],
        grace_s,
        hurried,
    )
    path.unlink(missing_ok=True)
