"""Measures the CPU and memory that a node's replicas use."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

import psutil

from serving.protocol.messages import ResourceUsage


class UsageSampler:
    def __init__(self) -> None:
        self._sampled_at = time.monotonic()
        self._cpu_s: dict[int, float] = {}

    def sample(self, leaders: Mapping[str, int]) -> dict[str, ResourceUsage]:
        """Each replica's usage since the last call, summed over the session that its process leads."""
        now, cpu_s = time.monotonic(), {}
        by_leader = {pid: ResourceUsage() for pid in leaders.values()}
        for pid in psutil.pids() if by_leader else ():
            with suppress(OSError, psutil.Error):
                if pid > 1 and (usage := by_leader.get(os.getsid(pid))):
                    process = psutil.Process(pid)
                    cpu_s[pid] = sum(process.cpu_times()[:2])
                    usage.memory_bytes += process.memory_info().rss
                    if pid in self._cpu_s:
                        cores = max(0, cpu_s[pid] - self._cpu_s[pid]) / (now - self._sampled_at)
                        usage.cpu_percent = round((usage.cpu_percent or 0) + 100 * cores, 1)
        self._sampled_at, self._cpu_s = now, cpu_s
        return {replica_id: by_leader[pid] for replica_id, pid in leaders.items()}
