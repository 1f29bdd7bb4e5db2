"""A paced replica that listens three seconds after its process began. Its argument is its port."""

import shlex
import sys
import time
from contextlib import suppress

import psutil

from benchmarks.processes import PYTHON
from benchmarks.router.upstreams.paced import serve
from benchmarks.router.upstreams.pacing import Pace

MODULE = "benchmarks.fleet.paced"
COMMAND = shlex.join([*PYTHON, MODULE, "{port}"])
START_S = 3
PACE = Pace(slots=8, tokens_per_chunk=4)


def pids_among(processes: list[psutil.Process]) -> set[int]:
    pids = set()
    for process in processes:
        with suppress(psutil.Error):
            if MODULE in process.cmdline():
                pids.add(process.pid)
    return pids


if __name__ == "__main__":
    # CPU time stands for the imports: a process's start time is known only to a second.
    time.sleep(max(0, START_S - time.process_time()))
    serve(int(sys.argv[1]), PACE)
