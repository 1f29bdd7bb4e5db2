"""Writes `fleetops` command lines for messages."""

import os
import shlex
import sys
from pathlib import Path

from fleetops.home import Home


def command_line(*arguments: str) -> str:
    """A command for this site that works when pasted into any shell, with no virtual environment active."""
    script = Path(sys.executable).with_name("fleetops")
    program = [str(script)] if script.exists() else [sys.executable, "-m", "fleetops"]
    line = shlex.join([*program, *arguments])
    if os.environ.get("FLEETOPS_HOME") or os.environ.get("XDG_DATA_HOME"):
        return f"FLEETOPS_HOME={shlex.quote(str(Home.from_environment().path))} {line}"
    return line
