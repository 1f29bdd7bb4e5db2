"""A whole site, run as a user runs it."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.console import Console
from tests.support.openai_client import openai_client
from tests.support.shared import empty_database
from tests.support.waiting import wait_for

FLEETOPS = str(Path(sys.executable).with_name("fleetops"))


class Site:
    def __init__(self, folder, program=FLEETOPS):
        self.folder = folder
        self.home = (folder / "a home").resolve()
        self.program = program
        self.environment = {
            name: value for name, value in os.environ.items() if name != "DJANGO_SETTINGS_MODULE"
        }
        self.environment |= {"FLEETOPS_HOME": str(self.home), "NO_PROXY": "127.0.0.1"}
        self.process = self._console = None
        self._output = folder / "up.txt"

    @property
    def output(self):
        return self._output.read_text()

    def launch(self, *command):
        self._close_console()
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command, stdout=output, stderr=output, env=self.environment, cwd=self.folder
            )

    def skip_migrations(self):
        """Copies in an empty, migrated database. The next run is still the site's first."""
        self.home.mkdir(mode=0o700, exist_ok=True)
        if not (database := self.home / "fleetops.sqlite3").exists():
            shutil.copyfile(empty_database(), database)
            database.chmod(0o600)
        return self

    def start(self, *flags, bind="127.0.0.1:0", from_nothing=False):
        if not from_nothing:
            self.skip_migrations()
        self.launch(self.program, "up", "--bind", bind, *flags)
        self.wait_for_output("fleetops is up", timeout_s=400)
        self.url = re.search(r"Thread +(\S+)/", self.output)[1]
        if secrets := re.search(r"Password +(\S+)\n +API key +(\S+)", self.output):
            self.password, self.key = secrets.groups()
        return self

    def join(self, *flags, prefix=()):
        """Starts `fleetops node`, which joins the site at REDIS_URL."""
        self.launch(*prefix, self.program, "node", *flags)
        self.wait_for_output("has joined")
        return self

    def wait_for_output(self, text, timeout_s=60):
        wait_for(lambda: text in self.output or self.process.poll() is not None, timeout_s)
        assert text in self.output

    def interrupt(self):
        self.process.send_signal(signal.SIGINT)

    def attempt(self, *arguments, stdin="", **environment):
        return subprocess.run(
            [self.program, *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            env=self.environment | environment,
            cwd=self.folder,
            timeout=120,
        )

    def run(self, *arguments, stdin=""):
        """Runs a command that must succeed. While the site runs, these share one process, for speed."""
        if stdin or not self.process or self.process.poll() is not None:
            done = self.attempt(*arguments, stdin=stdin)
        else:
            if not self._console or self._console.environment != self.environment:
                self._close_console()
                self._console = Console(self.environment, self.folder)
            done = self._console.run(arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def run_printed(self, heading):
        """Paste the line that `up` printed under a heading into a shell that knows nothing of the site."""
        line = self.output.split(heading + "\n")[1].splitlines()[0]
        bare = {"PATH": os.defpath + ":/usr/local/bin", "HOME": str(self.folder)}
        return subprocess.run(
            ["sh", "-c", line], env=bare, cwd="/", check=True, capture_output=True, text=True
        ).stdout

    def client(self, key=None):
        return openai_client(self.url + "/v1", key or self.key)

    def fleet(self, name="demo"):
        return next(
            fleet for fleet in json.loads(self.run("status", "--json"))["fleets"] if fleet["name"] == name
        )

    def settled(self, count, name="demo", without=()):
        """Wait until the fleet has exactly this many replicas, all ready."""

        def replicas():
            found = self.fleet(name)["replicas"]
            ready = [
                replica for replica in found if replica["state"] == "ready" and replica["id"] not in without
            ]
            return ready if len(found) == len(ready) == count else None

        return wait_for(replicas, 120)

    def child(self, name):
        return psutil.Process(json.loads((self.home / "run/processes.json").read_text())[name]["pid"])

    def processes(self):
        """Every process that this site started, including orphans, found by its FLEETOPS_HOME."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                # Redis overwrites its environment with its title.
                if process.environ().get("FLEETOPS_HOME") == str(self.home) or self._is_its_redis(process):
                    found.append(process)
        return found

    def _is_its_redis(self, process):
        is_redis = process.name().endswith("-server")
        return is_redis and str(self.home / "logs/redis.log") in [file.path for file in process.open_files()]

    def _close_console(self):
        if self._console:
            self._console.close()
        self._console = None

    def close(self):
        self._close_console()
        if self.process and self.process.poll() is None:
            self.interrupt()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
