"""What a killed command leaves behind."""

import os
import signal
import subprocess
import sys

import pytest
from django.db import connection

from fleetops.doctor import storage
from fleetops.storage import backup, temp_files
from serving.system import files
from tests.support.commands import run
from tests.support.released import RELEASES

pytestmark = pytest.mark.slow

# Runs a command that kills itself when it reaches a function.
KILLED_AT = """
import os, pkgutil, signal, sys
import django
from fleetops.cli.main import main
from serving.system import files
os.environ["DJANGO_SETTINGS_MODULE"] = "fleetops.settings"
django.setup()
owner, name = sys.argv.pop(1).split(":")
if sys.argv.pop(1) == "named":
    files._unnamed_file = lambda folder: None
setattr(pkgutil.resolve_name(owner), name, lambda *_, **__: signal.raise_signal(signal.SIGKILL))
main()
"""


def kill_at(function, drafts, environment, *command):
    line = [sys.executable, "-c", KILLED_AT, function, drafts, *command]
    assert subprocess.run(line, env=os.environ | environment).returncode == -signal.SIGKILL


def hidden_in(folder):
    return sorted(path.name for path in folder.rglob(".*"))


@pytest.mark.parametrize("command", ["backup {}", "signer rotate-site"])
def test_a_command_killed_with_a_key_in_its_draft_leaves_nothing(source, file, tmp_path, command):
    if (probe := files._unnamed_file(tmp_path)) is None:
        pytest.skip("This system has no unnamed files.")
    os.close(probe)
    kill_at("os:fsync", "unnamed", source, *command.format(file).split())
    assert (hidden_in(tmp_path), file.exists()) == ([], False)


def test_without_unnamed_files_the_next_backup_clears_up_but_spares_a_running_one(
    source, file, tmp_path, monkeypatch
):
    kill_at("os:fsync", "named", source, "backup", file)
    [abandoned] = hidden_in(tmp_path)
    monkeypatch.setattr(files, "_unnamed_file", lambda folder: None)
    with files.replacing(tmp_path / "running") as running:
        running.write(b"whole")
        backup.write(tmp_path / "another name")
        assert abandoned not in hidden_in(tmp_path)
    assert (hidden_in(tmp_path), (tmp_path / "running").read_bytes()) == ([], b"whole")


def test_a_killed_restore_is_cleared_up_but_a_running_one_is_not(source, file, home):
    backup.write(file)
    kill_at("fleetops.storage.restore:_verify", "unnamed", source, "restore", file, "--replace")
    left, warned = temp_files.find(), " ".join(each.text for each in storage.temporary_files())
    assert (".replaced-" in warned, ".restoring" in warned) == (True, connection.vendor == "sqlite")
    run("prepare")
    assert (hidden_in(home.path), [path for path in left if path.exists()]) == ([], [])
    with temp_files.restoring():
        (home.path / ".replaced-now").mkdir()
        temp_files.clear()
        assert hidden_in(home.path) == [".replaced-now"]


def test_the_drafts_of_the_first_release_go_and_the_users_files_stay(source, home, file, tmp_path, capsys):
    whole = (RELEASES[0] / "site.fleetops").read_bytes()
    home.backups.mkdir()
    for path in (
        tmp_path / ".monday.fleetops.k3_9x0ab",
        home.backups / ".before-migration-9.fleetops.0a1b2c3d",
    ):
        path.write_bytes(whole[:4096])
    (home.path / ".signing_key.next.k3_9x0ab").write_text("a key")
    theirs = {".site.fleetops": whole, ".site.fleetops.original": whole, ".notes.markdown": b"Mine."}
    for name, content in theirs.items():
        (tmp_path / name).write_bytes(content)
    run(f"backup {file}")
    assert hidden_in(tmp_path) == sorted(theirs)
    [warning] = capsys.readouterr().err.splitlines()
    assert ".site.fleetops.original is a hidden backup" in warning
