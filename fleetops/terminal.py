"""Helpers for a terminal: the command line to suggest to a user, and progress bars."""

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from fleetops.home import Home

Item = TypeVar("Item")
BAR = "{desc} {percentage:3.0f}% |{bar:30}| {n_fmt} of {total_fmt} {unit}, {remaining} to go"


def command_line(*arguments: str) -> str:
    """A command for this site that works when pasted into any shell, with no virtual environment active."""
    script = Path(sys.executable).with_name("fleetops")
    program = [str(script)] if script.exists() else [sys.executable, "-m", "fleetops"]
    line = shlex.join([*program, *arguments])
    if os.environ.get("FLEETOPS_HOME") or os.environ.get("XDG_DATA_HOME"):
        return f"FLEETOPS_HOME={shlex.quote(str(Home.from_environment().path))} {line}"
    return line


def with_progress(label: str, items: Iterable[Item], total: int, unit: str = "entries") -> Iterable[Item]:
    """Shows progress on standard error, once the work has lasted a second."""
    interval_s = 0.2 if sys.stderr.isatty() else 5
    return tqdm(items, label, total, unit=unit, bar_format=BAR, delay=1, mininterval=interval_s)
