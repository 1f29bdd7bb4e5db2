"""scripts/setup.sh, on a PATH that holds only package managers made for the test."""

import shutil
import subprocess
from pathlib import Path

import pytest

SETUP = Path(__file__).parent.parent / "scripts/setup.sh"
RECORDS_ITS_CALL = 'echo "${0##*/} $*" >> calls'
AS_ROOT, AS_USER = {"id": "echo 0"}, {"id": "echo 1000"}


def need_redis(folder, programs):
    shutil.copy(SETUP, folder)
    for name in ("dirname", "env"):
        (folder / name).symlink_to(shutil.which(name))
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    (folder / "calls").touch()
    command = [shutil.which("bash"), "-euc", ". ./setup.sh; need_redis"]
    done = subprocess.run(command, env={"PATH": str(folder)}, cwd=folder, capture_output=True, text=True)
    return done, (folder / "calls").read_text()


@pytest.mark.parametrize(
    ("manager", "user", "package"),
    [("apt-get", AS_ROOT, "redis-server"), ("brew", AS_USER, "redis"), ("conda", AS_USER, "redis-server")],
)
def test_a_missing_program_is_installed_and_that_is_said(tmp_path, manager, user, package):
    done, calls = need_redis(tmp_path, {manager: RECORDS_ITS_CALL} | user)
    assert done.returncode == 0
    assert done.stderr.startswith(f"Installing {package}")
    assert (calls.split()[0], calls.split()[-1]) == (manager, package)


def test_without_the_right_to_install_the_one_command_is_printed(tmp_path):
    done, calls = need_redis(tmp_path, {"apt-get": RECORDS_ITS_CALL, "sudo": "exit 1"} | AS_USER)
    [line] = done.stderr.splitlines()
    assert (done.returncode, calls) == (1, "")
    assert line.endswith("Run: sudo apt-get install -y redis-server")


def test_valkey_does_as_well_as_redis(tmp_path):
    done, calls = need_redis(tmp_path, {"apt-get": RECORDS_ITS_CALL, "valkey-server": ""} | AS_ROOT)
    assert (done.returncode, done.stderr, calls) == (0, "", "")
