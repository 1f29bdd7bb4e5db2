"""Runs the tests of what is stored again, on a real PostgreSQL."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
STORAGE_TESTS = [
    "record",
    "storage",
    "thread",
    "cli",
    "access",
    "accounts",
    "dashboards",
    "fleets/test_callers.py",
    "fleets/test_operations.py",
    "fleets/test_rollups.py",
    "fleets/test_samples.py",
    "fleets/test_decisions.py",
    "fleets/test_catalogue.py",
    "fleets/test_notes.py",
    "fleets/test_disclosure.py",
]


def test_the_tests_of_storage_pass(postgresql):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-m",
            "not any_database",
            *(HERE / path for path in STORAGE_TESTS),
        ],
        env=os.environ | {"FLEETOPS_TEST_DATABASE_URL": postgresql.url},
        cwd=HERE.parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
