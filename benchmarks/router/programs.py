"""Finds the peers and wrk, which only this benchmark needs."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

from benchmarks.processes import CHECKOUT

# What to run in place of a program's name, where a flag gave its path.
COMMANDS: dict[str, str] = {}
FROM_PYPI = {"vllm-router": "vllm-router", "litellm": "litellm[proxy]"}
INSTALLING = {
    "llama-server": "conda install -c conda-forge llama.cpp",
    "vllm": "build it for this CPU, and pass --vllm PATH",
}


def path_of(name: str) -> str:
    command = COMMANDS.get(name, name)
    # Debian puts haproxy where only root's PATH looks.
    if found := shutil.which(command) or shutil.which(command, path="/usr/sbin"):
        return str(Path(found).absolute())
    if name in FROM_PYPI:
        raise SystemExit(
            f"There is no {command}. Install it in an environment of its own:\n"
            f"  python3 -m venv DIR && DIR/bin/pip install '{FROM_PYPI[name]}'\n"
            f"Then pass --{name} DIR/bin/{name}, or leave it out with --only."
        )
    how = INSTALLING.get(name, f"apt-get install {name}")
    raise SystemExit(f"There is no {command} on PATH. Install it: {how}")


def version_of(name: str) -> str:
    if name == "fleetops":
        return _output_of("git", "-C", str(CHECKOUT), "describe", "--always", "--dirty") or "unknown"
    if name in FROM_PYPI:
        # vllm-router has no flag for it, so ask the environment that it is installed in.
        environment = Path(path_of(name)).resolve().parent.parent
        folders = [os.fspath(folder) for folder in environment.glob("lib/*/site-packages")]
        return next((found.version for found in metadata.distributions(name=name, path=folders)), "unknown")
    number = re.search(r"\d+\.\d+\.\d+", _output_of(path_of(name), "-v"))
    return number[0] if number else "unknown"


def _output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()
