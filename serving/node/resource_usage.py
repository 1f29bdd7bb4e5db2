"""The CPU and memory that a node's replicas take."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from serving.protocol.messages import ResourceUsage


class UsageSampler:
    def __init__(self) -> None:
        self._at = time.monotonic()
        self._cpu_s: dict[int, float] = {}
        self._host_s: tuple[float, float] | None = None

    def weigh(self, leaders: Mapping[str, int]) -> tuple[float | None, dict[str, ResourceUsage]]:
        """Since the last call: the host's CPU, and the load of each replica, which leads a session."""
        now, cpu_s = time.monotonic(), {}
        loads = {pid: ResourceUsage() for pid in leaders.values()}
        for pid in psutil.pids() if loads else ():
            with suppress(OSError, psutil.Error):
                if pid > 1 and (load := loads.get(os.getsid(pid))):
                    process = psutil.Process(pid)
                    cpu_s[pid] = sum(process.cpu_times()[:2])
                    load.memory_bytes += process.memory_info().rss
                    if pid in self._cpu_s:
                        share = max(0, cpu_s[pid] - self._cpu_s[pid]) / (now - self._at)
                        load.cpu_percent = round((load.cpu_percent or 0) + 100 * share, 1)
        self._at, self._cpu_s = now, cpu_s
        return self._host_percent(), {replica_id: loads[pid] for replica_id, pid in leaders.items()}

    def _host_percent(self) -> float | None:
        # psutil.cpu_percent remembers by thread, and these calls come from a pool.
        times = psutil.cpu_times()
        idle_s, all_s = times.idle + getattr(times, "iowait", 0), sum(times[:8])
        before, self._host_s = self._host_s, (idle_s, all_s)
        if before is None or all_s <= before[1]:
            return None
        return round(100 * min(1, max(0, 1 - (idle_s - before[0]) / (all_s - before[1]))), 1)
