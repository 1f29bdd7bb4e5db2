"""A site in a temporary home, driven by the commands that a user would type."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fleetops.errors import Refusal
from serving.node.settings import PYTHON

Found = TypeVar("Found")
# These variables could point at the user's real site, so the temporary one does not inherit them.
REAL_SITE = re.compile("FLEETOPS_.*|REDIS_URL|DATABASE_URL")
START_S, STOP_S, POLL_S = 120, 20, 0.5


@dataclass
class TempSite:
    folder: Path
    process: subprocess.Popen[bytes]
    url: str = ""

    @property
    def output(self) -> str:
        return (self.folder / "up.txt").read_text(errors="replace")

    def run(self, *arguments: str) -> str:
        done = subprocess.run(
            [*PYTHON, "fleetops", *arguments],
            env=_environment(self.folder),
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise Refusal(f"`{arguments[0]}` failed on the temporary site. {done.stderr.strip()}")
        return done.stdout

    def wait_for(self, find: Callable[[], Found | None], what: str, timeout_s: float) -> Found:
        deadline = time.monotonic() + timeout_s
        while not (found := find()):
            if self.process.poll() is not None:
                raise Refusal(f"The temporary site stopped. {self.output.strip().splitlines()[-1]}")
            if time.monotonic() > deadline:
                raise Refusal(f"Waited {timeout_s:.0f} s for {what}. The site's output:\n{self.output}")
            time.sleep(POLL_S)
        return found


@contextmanager
def temp_site(bind: str = "127.0.0.1:0") -> Iterator[TempSite]:
    with tempfile.TemporaryDirectory(prefix="fleetops-demo-") as name:
        folder = Path(name)
        with (folder / "up.txt").open("wb") as output:
            # A new session keeps the terminal's Ctrl-C from reaching the site: `_stop` signals it instead.
            process = subprocess.Popen(
                [*PYTHON, "fleetops", "up", "--no-demo", "--workers", "1", "--bind", bind],
                env=_environment(folder),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            site = TempSite(folder, process)
            site.wait_for(lambda: "fleetops is up" in site.output, "the site to start", START_S)
            site.url = re.findall(r"Thread +(\S+)/", site.output)[0]
            yield site
        finally:
            _stop(process)


def _environment(folder: Path) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not REAL_SITE.fullmatch(name)}
    return kept | {"FLEETOPS_HOME": str(folder / "home")}


def _stop(process: subprocess.Popen[bytes]) -> None:
    """The first SIGTERM drains the site, and the second stops it at once."""
    while process.poll() is None:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(STOP_S)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            continue
