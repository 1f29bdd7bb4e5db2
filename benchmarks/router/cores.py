"""Pins a server to a core, and measures how busy the cores are."""

import os
from contextlib import suppress

import psutil

from benchmarks.processes import Server


def two_cores() -> tuple[int, int]:
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        raise SystemExit(
            "This workload needs two cores: one for the router, and one for wrk and the upstream."
        )
    return allowed[0], allowed[1]


def move(server: Server, core: int) -> None:
    for process in server.family():
        with suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, {core})


def percent_busy_since_last_asked() -> list[float]:
    return psutil.cpu_percent(percpu=True)
