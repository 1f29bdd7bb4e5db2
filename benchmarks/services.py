"""A PostgreSQL and a Redis of one's own, for drills and tests."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psutil

from benchmarks.processes import Server, environment
from benchmarks.router.loopback import HOST, free_port


class PostgreSQL:
    def __init__(self, address: str = HOST, *, durable: bool = True, within: Path = Path("/tmp")) -> None:
        self._programs = Path(
            shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        ).parent
        # It refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._within, port, self._password = within, free_port(), secrets.token_hex(16)
        self._options = f"-k '' -h {address} -p {port}" + " -c fsync=off" * (not durable)
        self.url = f"postgres://fleetops:{self._password}@{address}:{port}/postgres"
        self.variables: Mapping[str, str] = {}

    def __enter__(self) -> Self:
        self._folder = Path(tempfile.mkdtemp(dir=self._within))
        (password := self._folder / "password").write_text(self._password)
        for path in (self._folder, password) if self._user else ():
            shutil.chown(path, str(self._user))
        setup = ("--username=fleetops", f"--pwfile={password}", "--encoding=UTF8", "--locale=C", "--no-sync")
        self._run("initdb", *setup, "--auth=scram-sha-256")
        (self._folder / "data/pg_hba.conf").write_text("host all all samenet scram-sha-256\n")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.process():
            self.crash()
        shutil.rmtree(self._folder)

    def start(self) -> None:
        self._run("pg_ctl", "start", "--wait", "-l", f"{self._folder}/log", "-o", self._options)

    def crash(self) -> None:
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def process(self) -> psutil.Process | None:
        try:
            found = psutil.Process(int((self._folder / "data/postmaster.pid").read_text().split()[0]))
            return found if str(self._folder / "data") in found.cmdline() else None
        except (OSError, psutil.Error):
            return None

    def _run(self, program: str, *arguments: str) -> None:
        subprocess.run(
            [self._programs / program, "-D", f"{self._folder}/data", *arguments],
            user=self._user,
            cwd=self._folder,
            env=environment(self.variables),
            check=True,
            stdout=subprocess.DEVNULL,
        )


class Redis:
    def __init__(self, address: str = HOST, program: str = "redis-server") -> None:
        port, password = free_port(), secrets.token_hex(16)
        self._command = [program, "--bind", address, "--port", str(port), "--requirepass", password]
        self.url = f"redis://:{password}@{address}:{port}/0"
        self.variables: Mapping[str, str] = {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self.server = server = Server([*self._command, "--save", ""], self.variables)
        server.wait_until(lambda: "Ready to accept" in server.output)

    def stop(self) -> None:
        self.server.stop()
