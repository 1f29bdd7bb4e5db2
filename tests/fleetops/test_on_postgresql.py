"""Runs the tests of what is stored again, on a real PostgreSQL."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import quote

import pytest

HERE = Path(__file__).parent
STORAGE_TESTS = [
    "record",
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


@pytest.fixture
def postgresql_url():
    programs = Path(shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))).parent
    # It refuses to run as root. /tmp keeps its socket's path short, and in reach of that other user.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [programs / program, "-D", f"{folder}/data", *arguments]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "--username=tests", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
        run("pg_ctl", "start", "--wait", "-l", f"{folder}/log", "-o", f"-k {folder} -h '' -c fsync=off")
        try:
            yield f"postgres://tests@{quote(folder, safe='')}/postgres"
        finally:
            run("pg_ctl", "stop", "--wait", "--mode=immediate")


def test_the_tests_of_storage_pass(postgresql_url):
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
        env=os.environ | {"FLEETOPS_TEST_DATABASE_URL": postgresql_url},
        cwd=HERE.parent.parent,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
