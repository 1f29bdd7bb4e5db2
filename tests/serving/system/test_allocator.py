import platform
import subprocess
import sys

import pytest

REBUILD_A_TABLE = """
import psutil
from serving.system.allocator import limit_fragmentation

limit_fragmentation()
before, small = psutil.Process().memory_info().rss, []
for _ in range(3):
    table = b"x" * 2**23
    small.append(b"x" * 2**16)
    del table
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has these settings")
def test_a_large_block_is_given_back_however_often_it_is_made():
    assert int(subprocess.check_output([sys.executable, "-c", REBUILD_A_TABLE])) < 2**21
