"""The cores and memory that this process may use, which a cgroup can limit, and sizes in words."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

# A cgroup's limit, its use, and the lines of memory.stat that count reclaimable cache: v2, then v1.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


class Host:
    def __init__(self, root: Path = Path("/")) -> None:
        self._groups = list(_cgroups(root))

    def cores(self) -> int:
        # Physical cores, because a second thread on a core does not speed up matrix multiplication.
        counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
        if hasattr(os, "sched_getaffinity"):
            counts.append(len(os.sched_getaffinity(0)))
        for group in self._groups:
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
                with suppress(OSError, ValueError):
                    quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
                    if quota > 0:
                        counts.append(max(1, quota // period))
        return min(counts)

    def memory(self) -> tuple[int, int]:
        """Returns the total and the free memory, in bytes."""
        host = psutil.virtual_memory()
        total, free = host.total, host.available
        for group in self._groups:
            for limit_file, use_file, reclaimable in MEMORY_FILES:
                with suppress(OSError, ValueError):
                    if (limit := int((group / limit_file).read_text())) < host.total:
                        stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                        cached = sum(int(stat.get(name, 0)) for name in reclaimable)
                        total = min(total, limit)
                        free = min(free, limit - int((group / use_file).read_text()) + cached)
        return total, free


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's cgroups and their ancestors, whose limits apply to it too."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or {"cpu", "memory"} & set(controllers.split(",")):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    if (folder := root / "sys/fs/cgroup" / controllers / group).is_dir():
                        yield folder


def describe_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
