import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from django.db import IntegrityError, connection, transaction

from fleetops.errors import Refusal
from fleetops.fleets.models import Decision
from fleetops.record import files, log, site_key
from fleetops.record.models import Entry, Kind
from fleetops.record.visibility import Reader
from tests.support.commands import database_url
from tests.support.independent_verifier import ssh_accepts, verified_bodies
from tests.support.records import verify_stored

read_file = partial(files.read_file, Reader())


def append(text="", author=None):
    return log.append(log.Draft(log.compose(Kind.LESSON, {}, author=author, text=text)))


def test_ssh_keygen_accepts_a_chain_of_entries(admin, tmp_path):
    append("Größer, 大きく\n", admin)
    first, second = verified_bodies(read_file, tmp_path)
    assert (first["kind"], first["author"]) == ("key", {"name": "site", "type": "site"})
    assert (second["text"], second["author"]["name"]) == ("Größer, 大きく\n", "admin")
    assert len(bytes.fromhex(second["salt"])) == 16
    assert first["salt"] != second["salt"]


def test_ssh_keygen_refuses_a_changed_envelope_and_another_namespace(admin, tmp_path):
    signers, envelope, signature = map(read_file, ("allowed_signers", "000001.json", "000001.json.sig"))
    assert not ssh_accepts(tmp_path, signers, envelope.replace(b'"seq": 1', b'"seq": 2'), signature)
    assert not ssh_accepts(tmp_path, signers, envelope, signature, namespace="fleetops-decision")


def test_an_envelope_has_the_fields_of_format_1_and_names_the_key_as_openssh_does(admin, home):
    envelope = json.loads(read_file("000001.json"))
    listed = subprocess.run(["ssh-keygen", "-l", "-f", home.signing_key], capture_output=True, text=True)
    assert envelope == {
        "format": 1,
        "log": listed.stdout.split()[1],
        "seq": 1,
        "time": Entry.objects.get().time.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "kind": "key",
        "prev": None,
        "body": envelope["body"],
        "author_sig": None,
        "withheld": False,
        "redacts": None,
    }


@pytest.mark.slow
def test_concurrent_writers_make_one_unbroken_chain(committing, admin, tmp_path):
    def write(number):
        append(str(number))
        connection.close()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(write, range(24)))
    assert sorted(int(body["text"]) for body in verified_bodies(read_file, tmp_path)[1:]) == list(range(24))


def test_an_entry_cannot_be_saved_again_or_deleted(admin):
    entry = Entry.objects.get()
    with pytest.raises(TypeError):
        entry.delete()
    with pytest.raises(IntegrityError):
        entry.save()


@pytest.mark.parametrize(
    ("vendor", "statement"),
    [
        ("", "UPDATE record_entry SET envelope = signature"),
        ("", "DELETE FROM record_entry"),
        ("sqlite", "INSERT OR REPLACE INTO record_entry SELECT * FROM record_entry"),
        ("postgresql", "SET CONSTRAINTS ALL IMMEDIATE; TRUNCATE record_entry CASCADE"),
    ],
)
def test_the_database_itself_refuses_to_change_an_envelope(admin, vendor, statement):
    if vendor not in ("", connection.vendor):
        pytest.skip(f"only {vendor} has this statement")
    with pytest.raises(IntegrityError, match="append-only"), transaction.atomic():
        connection.cursor().execute(statement)


@pytest.mark.slow
def test_writers_killed_at_any_moment_lose_no_entry_and_leave_none_half_made(
    committing, fleet, home, tmp_path
):
    environment = os.environ | {
        "FLEETOPS_HOME": str(home.path),
        "DATABASE_URL": database_url(),
        "DJANGO_SETTINGS_MODULE": "fleetops.settings",
    }
    chance, acknowledged = random.Random(1), []
    for _ in range(3):
        writers = [
            subprocess.Popen(
                [sys.executable, "-m", "tests.support.crashing_writer", str(chance.randrange(60, 400))],
                env=environment,
                stdout=subprocess.PIPE,
                text=True,
            )
            for _ in range(3)
        ]
        for writer in writers:
            acknowledged += writer.communicate(timeout=120)[0].split()
            assert writer.returncode == -9
    append()
    assert Entry.objects.filter(digest__in=acknowledged).count() == len(acknowledged) > 9
    assert Decision.objects.count() == Entry.objects.filter(body__kind=Kind.DECISION).count()
    assert verify_stored(tmp_path).entries == Entry.objects.count()


def test_a_lost_or_swapped_key_is_refused_and_never_replaced(admin, home):
    home.signing_key.unlink()
    with pytest.raises(Refusal, match="missing"):
        log.open_record()
    assert not home.signing_key.exists()
    site_key.create(home.signing_key)
    with pytest.raises(Refusal, match="not the key that signs this record"):
        append()


@pytest.mark.parametrize(
    "name", ["000002.json", "1.json", "0000001.json", "000001.body.json.sig", "signing_key"]
)
def test_only_the_records_files_exist(admin, name):
    assert read_file(name) is None
