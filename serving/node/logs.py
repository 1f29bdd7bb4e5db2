"""A node's replica logs: reading their ends, and keeping them within bounds."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from serving.system.files import last_lines, rotate

ENDED_LOGS_KEPT = 200


def tail(log: Path, lines: int, keys: Iterable[str]) -> str:
    return "\n".join(last_lines(log, lines, filter(None, (*keys, os.environ.get("HF_TOKEN")))))


def tidy(folder: Path, running: Collection[str]) -> None:
    with suppress(OSError):
        logs = sorted(folder.glob("*.log"), key=lambda log: log.stat().st_mtime)
        for log in logs:
            rotate(log)
        ended = [log for log in logs if log.stem.removeprefix("standby-") not in running]
        for log in ended[:-ENDED_LOGS_KEPT]:
            log.unlink()
            log.with_suffix(".log.1").unlink(missing_ok=True)
