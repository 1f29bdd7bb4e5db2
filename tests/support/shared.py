"""What is slow to make, and is made once for all the workers of a run."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path


def made_once(name, make):
    """A folder that `make` has filled. It is only to be read."""
    folder = Path(os.environ["FLEETOPS_TEST_SHARED"]) / name
    with folder.with_suffix(".lock").open("a+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not lock.seek(0, os.SEEK_END):
            folder.mkdir(exist_ok=True)
            make(folder)
            lock.write("made")
    return folder


def empty_database():
    def migrate(folder):
        environment = os.environ | {"FLEETOPS_HOME": str(folder), "DATABASE_URL": ""}
        command = [sys.executable, "-m", "fleetops", "migrate", "--skip-checks", "--verbosity=0"]
        subprocess.run(command, env=environment, check=True)

    return made_once("migrated", migrate) / "fleetops.sqlite3"


def tiny_model():
    def make(folder):
        # In a process of its own, which keeps torch out of this one.
        subprocess.run([sys.executable, "-P", Path(__file__).with_name("tiny_model.py"), folder], check=True)

    return made_once("tiny", make)
