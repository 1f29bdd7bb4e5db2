import json
import stat
import threading
import zipfile

import pytest
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder

from fleetops.errors import Refusal
from fleetops.fleets.decisions import decide
from fleetops.fleets.proposals import Proposal
from fleetops.record import log, site_key
from fleetops.storage import archive, backup, tables
from tests.support.commands import run


def rows_in(file, table):
    return zipfile.ZipFile(file).read(f"tables/{table}.jsonl").splitlines()[1:]


def test_a_backup_is_private_and_the_command_says_why(source, fleet, file):
    assert "it contains the site's signing key" in run(f"backup {file}")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert json.loads(run(f"backup {file} --json"))["head"] == log.head().digest


@pytest.mark.slow
def test_a_backup_is_a_snapshot_and_blocks_no_writer(source, admin, fleet, file, monkeypatch):
    def write():
        decide(admin, fleet, Proposal(1, "Meanwhile."))
        connection.close()

    def dump_after_a_write(model, dump=tables.dump):
        (writer := threading.Thread(target=write)).start()
        writer.join()
        return dump(model)

    monkeypatch.setattr(tables, "dump", dump_after_a_write)
    assert backup.write(file).entries == len(rows_in(file, "record_entry")) == 3
    assert (len(rows_in(file, "record_body")), len(rows_in(file, "fleets_decision"))) == (3, 1)
    assert log.head().seq > 20


def test_a_failed_backup_leaves_the_previous_one_and_no_other_file(source, file, monkeypatch):
    backup.write(file)
    before = file.read_bytes(), set(file.parent.iterdir())

    def fill_the_disk(model):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(tables, "dump", fill_the_disk)
    with pytest.raises(Refusal, match="No space left"):
        backup.write(file)
    assert (file.read_bytes(), set(file.parent.iterdir())) == before


def test_a_backup_overwrites_nothing_but_a_backup_of_this_site(source, home):
    for path in (home.signing_key, home.path):
        with pytest.raises(Refusal, match="is not an earlier backup of this site"):
            backup.write(path)


def test_a_backup_is_refused_without_the_current_signing_key(source, home, file):
    site_key.create(home.signing_key)
    with pytest.raises(Refusal, match="is not the key that signs this record"):
        backup.write(file)


def test_a_rotation_that_cannot_write_its_backup_does_not_happen(source, tmp_path):
    with pytest.raises(Refusal, match="Cannot write the backup"):
        run(f"signer rotate-site --backup {tmp_path}/missing/file")
    assert log.head().seq == 1


@pytest.mark.slow
def test_every_cut_and_every_changed_byte_is_refused_or_harmless(source, file, tmp_path):
    backup.write(file)
    whole, damaged = file.read_bytes(), tmp_path / "damaged"

    def parts(path):
        with archive.open_verified(path) as found:
            return found.manifest, [found.archive.read(name) for name in found.manifest.sha256]

    expected, refused = parts(file), 0
    for at in range(0, len(whole), len(whole) // 60):
        damaged.write_bytes(whole[:at])
        with pytest.raises(Refusal, match="cut short"):
            parts(damaged)
        damaged.write_bytes(whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :])
        try:
            assert parts(damaged) == expected
        except Refusal:
            refused += 1
    assert refused > 20


@pytest.mark.parametrize("later", [{"format": 2}, {"migrations": [["fleets", "9999_later"]]}])
def test_a_newer_programs_backup_is_refused(source, file, later):
    backup.write(file)
    stated = json.loads(zipfile.ZipFile(file).read(archive.MANIFEST))
    with zipfile.ZipFile(file, "w") as rewritten:
        rewritten.writestr(archive.MANIFEST, json.dumps(stated | later))
    with pytest.raises(Refusal, match="newer fleetops"):
        run(f"restore {file} --replace")


@pytest.mark.parametrize("command", ["status", "prepare", "web", "control", "backup FILE"])
def test_a_newer_programs_database_is_refused(source, command, file):
    (recorder := MigrationRecorder(connection)).record_applied("fleets", "9999_later")
    try:
        with pytest.raises(Refusal, match=r"from a newer fleetops: it has the migration fleets\.9999_later"):
            run(command.replace("FILE", str(file)))
    finally:
        recorder.record_unapplied("fleets", "9999_later")
