"""Makes this version's folder by running a real site, with every kind of entry and of other stored data."""

import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from fleetops.cli.demo.tour import write_days
from tests.support.http import CLIENT
from tests.support.load import under_load
from tests.support.released import FOLDER
from tests.support.site import Site
from tests.support.waiting import wait_for

PEOPLE = """
user add maria --ssh-key maria.pub --email maria@example.org
user add advisor --agent-of maria
group add on-call
group join on-call maria
grant @on-call metrics
grant maria decide
grant advisor reply --fleet chat
key create admin --scope infer --fleet chat --requests-per-minute 600 --label Throttled
"""
BEFORE_THE_BACKUP = """
fleet add hidden --observed --level private --fixed 3 --why 'As it runs.'
fleet add seen --observed --cycle 10m --fixed 2 --why 'As it runs.'
import seen day.csv --start 2026-01-05T00:00:00Z
advise chat
lesson chat --title 'Naïve sizing 日本語' --text 'It is *idle* at night.' --measured 5m
reply 5 --text 'Too much said.' --as advisor
signer rotate-site
"""
AFTER_THE_BACKUP = """
decide chat --floor 1 --ceiling 2 --why 'It is idle at night.' --rejected 'Two, fixed' --key maria
decide chat --fixed 2 --until 1h --why 'A launch.'
correct 5 --text 'It is two cores.'
release hidden --all --why 'It is old.'
"""


def make(site, folder):
    def run(lines):
        for line in lines.strip().splitlines():
            site.run(*shlex.split(line))

    def kinds():
        return [each["kind"] for each in CLIENT.get(f"{site.url}/api/entries/?all=1").json()["entries"]]

    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", site.folder / "maria"], check=True
    )
    write_days(site.folder / "day.csv", 600, 1, seed=0)
    site.environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    site.run("prepare")
    site.run("backup", "empty.fleetops")
    site.run("restore", "empty.fleetops", "--replace")
    site.run("user", "add", "ivan", "--password-stdin", stdin="a throwaway password")
    site.start("--no-demo").key = site.run(
        "key", "create", "admin", "--scope", "infer", "--scope", "metrics"
    ).strip()
    run("user set admin --email admin@example.org\nuser disable ivan\nuser enable ivan")
    paced = "python -m serving.paced --port {port}"
    first = ("--fixed", "1", "--expect-replicas", "1", "--why", "To begin with.")
    site.run("fleet", "add", "chat", "--command", paced, "--cycle", "1m", "--level", "full", *first)
    site.settled(1, "chat")
    run(PEOPLE)
    with under_load(site, "chat", clients=2):
        wait_for(lambda: time.sleep(1) or {"shape", "outcome", "cold-start"} <= set(kinds()), 400)
    run(BEFORE_THE_BACKUP)
    site.run("backup", folder / "site.fleetops")
    run(AFTER_THE_BACKUP)
    reply = CLIENT.get(f"{site.url}/api/entries/?kind=reply").json()["entries"][0]["seq"]
    site.run("redact", str(reply), "--why", "It named a customer.")
    site.close()
    site.run("export", copy := site.folder / "export")
    shutil.make_archive(str(folder / "export"), "gztar", copy)
    with closing(sqlite3.connect(site.home / "fleetops.sqlite3")) as database:
        database.execute("VACUUM INTO ?", [str(folder / "home/fleetops.sqlite3")])
    for name in ("secret_key", "signing_key"):
        shutil.copy(site.home / name, folder / "home")
    shutil.copy(site.folder / "maria", folder)
    credentials = {"username": "ivan", "password": "a throwaway password", "key": site.key}
    (folder / "credentials.json").write_text(json.dumps(credentials, indent=2) + "\n")


if __name__ == "__main__":
    (own := FOLDER / version("fleetops")).mkdir()
    (own / "home").mkdir()
    with tempfile.TemporaryDirectory() as scratch, closing(Site(Path(scratch))) as running:
        make(running, own)
