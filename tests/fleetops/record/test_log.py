import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import IntegrityError, connection
from fleetops.record.signing import SigningKey

from fleetops.errors import Refusal
from fleetops.record import log
from fleetops.record.files import read_file
from fleetops.record.models import Entry, Kind
from tests.support.stranger import ssh_accepts, verified_bodies


def test_ssh_keygen_accepts_a_chain_of_entries(admin, tmp_path):
    log.append(Kind.DECISION, {}, author=admin, text="Größer, 大きく\n")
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


@pytest.mark.django_db(transaction=True)
def test_concurrent_writers_make_one_unbroken_chain(admin, tmp_path):
    def write(number):
        log.append(Kind.DECISION, {}, text=str(number))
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


def test_a_lost_or_swapped_key_is_refused_and_never_replaced(admin, home):
    home.signing_key.unlink()
    with pytest.raises(Refusal, match="missing"):
        log.open_record()
    assert not home.signing_key.exists()
    SigningKey.create(home.signing_key)
    with pytest.raises(Refusal, match="not the key that signs this record"):
        log.append(Kind.DECISION, {})


@pytest.mark.parametrize(
    "name", ["000002.json", "1.json", "0000001.json", "000001.body.json.sig", "signing_key"]
)
def test_only_the_records_files_exist(admin, name):
    assert read_file(name) is None
