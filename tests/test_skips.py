import os
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLE = """
import pytest

@pytest.mark.skipif(True, reason="there is no CUDA device")
def test_allowed(): ...

@pytest.mark.skipif(True, reason="nginx is not installed")
def test_marked(): ...

def test_called():
    pytest.skip("The hub cannot be reached.")
"""


@pytest.mark.parametrize(("strict", "summary"), [("1", "1 failed, 1 skipped, 1 error"), ("", "3 skipped")])
def test_in_ci_a_test_skips_only_for_a_listed_reason(tmp_path, strict, summary):
    (tmp_path / "test_sample.py").write_text(SAMPLE)
    variables = {
        "FLEETOPS_TEST_STRICT_SKIPS": strict,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "",
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "tests.support.skips"],
        cwd=tmp_path,
        env=os.environ | variables | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert summary in done.stdout
