"""Keeping a node's replica logs within bounds."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from serving.files import rotate

ENDED_LOGS_KEPT = 200


def tidy(folder: Path, running: Collection[str]) -> None:
    with suppress(OSError):
        logs = sorted(folder.glob("*.log"), key=lambda log: log.stat().st_mtime)
        for log in logs:
            rotate(log)
        ended = [log for log in logs if log.stem.removeprefix("standby-") not in running]
        for log in ended[:-ENDED_LOGS_KEPT]:
            log.unlink()
            log.with_suffix(".log.1").unlink(missing_ok=True)
