"""The drills take minutes, so the tests only check that their commands load."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("module", ["benchmarks.drills", "benchmarks.fleet"])
def test_the_command_loads_without_djangos_settings(module, monkeypatch):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE", raising=False)
    usage = subprocess.check_output([sys.executable, "-m", module, "--help"], cwd=Path(__file__).parents[1])
    assert usage.startswith(f"usage: python -m {module}".encode())
