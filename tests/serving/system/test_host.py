import pytest

from serving.system.host import Host

GIB = 2**30
VERSION_2 = {
    "proc/self/cgroup": "0::/site/node\n",
    "sys/fs/cgroup/site/cpu.max": "150000 100000\n",
    "sys/fs/cgroup/site/node/cpu.max": "max 100000\n",
    "sys/fs/cgroup/site/memory.max": "max\n",
    "sys/fs/cgroup/site/node/memory.max": GIB,
    "sys/fs/cgroup/site/node/memory.current": GIB - 1000,
    "sys/fs/cgroup/site/node/memory.stat": "anon 5\nactive_file 20\ninactive_file 300\n",
}
# In a container, the process's own group is mounted as the root.
VERSION_1 = {
    "proc/self/cgroup": "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB - 1000,
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 320\n",
}


@pytest.mark.parametrize("files", [VERSION_2, VERSION_1])
def test_a_cgroups_limits_bind_below_the_hosts(tmp_path, files):
    assert Host(tmp_path).memory()[0] > GIB
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    assert (Host(tmp_path).cores(), Host(tmp_path).memory()) == (1, (GIB, 1320))
