"""The stand-in replica that ships, `serving.paced`, as a process."""

import subprocess
import sys
from contextlib import contextmanager

COMMAND = (sys.executable, "-m", "serving.paced")


@contextmanager
def running_paced(flags=""):
    """Gives its URL."""
    with subprocess.Popen(
        [*COMMAND, "--port", "0", *flags.split()], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()
