"""Both verifiers, on the same damaged exports."""

import functools
import http.server
import re
import shutil
import subprocess
import threading
from types import SimpleNamespace

import pytest

from fleetops.errors import Refusal
from fleetops.fleets.decisions import decide, draft_decision
from fleetops.fleets.entries.redaction import draft_redaction, draft_release
from fleetops.fleets.proposals import Proposal
from fleetops.record import log, manifest, signers, site_key, sources
from fleetops.record.format import AUTHOR_SIGNATURE, BODY, ENVELOPE, SIGNATURE, encode, signer_line
from fleetops.record.sshsig import public_key_of
from fleetops.record.verify import VerificationError, verify
from fleetops.thread.export.writer import export
from tests.support.records import Forger

pytestmark = pytest.mark.slow

SIGNED, REDACTED, WITHHELD, RELEASED, ROTATION, LAST = 5, 6, 7, 8, 10, 13


@pytest.fixture
def record(admin, fleet, make_fleet, register_key, home, tmp_path):
    author_key, old_key = register_key(admin), site_key.load(home.signing_key)
    decide(admin, fleet, Proposal(3, "Signed"), sign=author_key.sign)
    decide(admin, fleet, Proposal(1, "To be redacted"), sign=author_key.sign)
    private = make_fleet("private", level="private")
    signers.retire_signer(admin, author_key.fingerprint())
    signers.rotate_site_key(admin)
    log.append(draft_release(admin, private, [RELEASED], "Why"))
    log.append(draft_redaction(admin, REDACTED, "Why"))
    decide(admin, fleet, Proposal(2, "The last"))
    head = export(folder := tmp_path / "an export").head
    # What is left is the record alone, which these tests extend and cut. test_verify_pages.py has the pages.
    for name in (manifest.FILE, manifest.SIGNATURE, "log/index.html"):
        (folder / name).unlink()
    return SimpleNamespace(
        folder=folder,
        log=Forger(folder / "log"),
        head=head,
        key=site_key.load(home.signing_key),
        old_key=old_key,
        foreign_key=site_key.create(tmp_path / "other"),
        author_key=author_key,
        next_decision=draft_decision(admin, fleet, Proposal(1, "Forged")).content,
    )


def by_command(folder, since=None):
    try:
        return str(verify(str(folder), since))
    except VerificationError as invalid:
        return str(invalid)


def by_script(folder, since=None, hasher="sha256sum"):
    """With nothing on PATH but what the script says that it needs."""
    (tools := folder.parent / f"with {hasher}").mkdir(exist_ok=True)
    for tool in ("ssh-keygen", "jq", hasher):
        if not (tools / tool).exists():
            (tools / tool).symlink_to(shutil.which(tool))
    command = [shutil.which("bash"), folder / "verify.sh", *(["--since", since] if since else [])]
    done = subprocess.run(command, env={"PATH": str(tools)}, capture_output=True, text=True, timeout=120)
    assert (done.returncode == 0) == done.stdout.startswith(("All ", "The only "))
    return done.stdout or done.stderr


def assert_both_report(pattern, folder, since=None):
    for message in (by_command(folder, since), by_script(folder, since)):
        assert re.match(pattern, message), message


def change_a_byte(file):
    content = file.read_bytes()
    middle = len(content) * 3 // 4
    file.write_bytes(
        content[:middle] + (b"a" if content[middle : middle + 1] != b"a" else b"b") + content[middle + 1 :]
    )


def rewrite(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


def swap(record, first, second):
    for ending in (ENVELOPE, SIGNATURE, BODY):
        one, other = record.log.file(first, ending), record.log.file(second, ending)
        content = one.read_bytes()
        one.write_bytes(other.read_bytes())
        other.write_bytes(content)


def add_key(record, key, **envelope):
    body = record.log.read(1, BODY) | {"adds": log.key_reference("site", public_key_of(key))}
    return record.log.append(envelope.pop("signed_by", record.key), encode(body), **envelope)


DAMAGE = {
    "a byte of an envelope": (3, lambda r: change_a_byte(r.log.file(3, ENVELOPE))),
    "a byte of a signature": (3, lambda r: change_a_byte(r.log.file(3, SIGNATURE))),
    "a byte of a body": (3, lambda r: change_a_byte(r.log.file(3, BODY))),
    "a byte of the first body": (1, lambda r: change_a_byte(r.log.file(1, BODY))),
    "a byte of a released body": (RELEASED, lambda r: change_a_byte(r.log.file(RELEASED, BODY))),
    "a byte of an author's signature": (
        SIGNED,
        lambda r: change_a_byte(r.log.file(SIGNED, AUTHOR_SIGNATURE)),
    ),
    "a byte of the redaction": (12, lambda r: change_a_byte(r.log.file(12, ENVELOPE))),
    "a redaction of another entry": (
        12,
        lambda r: rewrite(r.log.file(12, ENVELOPE), b'"redacts": 6', b'"redacts": 5'),
    ),
    "the last byte of a signature": (
        3,
        lambda r: rewrite(r.log.file(3, SIGNATURE), b"END SSH SIGNATURE-----\n", b"END SSH SIGNATURE-----x"),
    ),
    "a missing entry": (9, lambda r: r.log.file(9, ENVELOPE).unlink()),
    "a missing last entry": (LAST, lambda r: r.log.file(LAST, ENVELOPE).unlink()),
    "two entries swapped": (2, lambda r: swap(r, 2, 3)),
    "a dropped body": (3, lambda r: r.log.file(3, BODY).unlink()),
    "a dropped key body": (4, lambda r: r.log.file(4, BODY).unlink()),
    "a dropped released body": (RELEASED, lambda r: r.log.file(RELEASED, BODY).unlink()),
    "a dropped body, then more": (
        2,
        lambda r: (r.log.file(2, BODY).unlink(), change_a_byte(r.log.file(9, BODY))),
    ),
    "a dropped author's signature": (SIGNED, lambda r: r.log.file(SIGNED, AUTHOR_SIGNATURE).unlink()),
    "a planted author's signature": (
        3,
        lambda r: r.log.file(3, AUTHOR_SIGNATURE).write_bytes(r.author_key.sign(b"x")),
    ),
    "a planted withheld body": (WITHHELD, lambda r: r.log.file(WITHHELD, BODY).write_text("{}")),
    "a redaction beyond the head": (REDACTED, lambda r: r.log.cut_to(11)),
    "a foreign key": (LAST + 1, lambda r: r.log.append(r.foreign_key)),
    "a foreign log": (LAST + 1, lambda r: r.log.append(r.key, log="SHA256:other")),
    "another past": (LAST + 1, lambda r: r.log.append(r.key, prev="0" * 64)),
    "a retired site key": (LAST + 1, lambda r: r.log.append(r.old_key)),
    "a retired author key": (
        LAST + 1,
        lambda r: r.log.append(r.key, r.next_decision, r.author_key.sign(r.next_decision)),
    ),
    "a key that adds itself": (LAST + 1, lambda r: add_key(r, r.foreign_key, signed_by=r.foreign_key)),
    "a retired key added again": (LAST + 1, lambda r: add_key(r, r.old_key)),
    "a withheld key entry": (LAST + 1, lambda r: add_key(r, r.foreign_key, withheld=True)),
    "a redacted key entry": (LAST + 1, lambda r: r.log.append(r.key, redacts=ROTATION)),
}


def test_a_sound_record_passes_with_either_hasher_and_an_unknown_kind(record):
    record.log.append(record.key)
    assert_both_report(f"All {LAST + 1} entries verify", record.folder, since=f"{LAST} {record.head}")
    if shutil.which("shasum"):
        assert by_script(record.folder, hasher="shasum").startswith("All ")


def test_a_new_sites_record_passes(admin, tmp_path):
    export(folder := tmp_path / "export")
    assert_both_report("The only entry verifies", folder)


def test_both_name_the_first_bad_entry(record, subtests, tmp_path):
    sound = shutil.copytree(record.folder / "log", tmp_path / "sound")
    for damage, (seq, do) in DAMAGE.items():
        shutil.rmtree(record.folder / "log")
        shutil.copytree(sound, record.folder / "log")
        with subtests.test(damage):
            do(record)
            assert_both_report(f"Entry {seq} is bad", record.folder)


def test_where_a_lost_entry_may_have_been_the_redaction_both_name_both(record):
    record.log.file(3, BODY).unlink()
    record.log.file(9, ENVELOPE).unlink()
    assert_both_report("Entry 9 is bad.*entry 3 lacks its body too", record.folder)


def test_both_catch_swapped_signers_and_never_trust_them(record):
    with (record.folder / "log/allowed_signers").open("a") as handed:
        print(signer_line("site", public_key_of(record.foreign_key).line), file=handed)
    assert_both_report("allowed_signers", record.folder)
    record.log.append(record.foreign_key)
    assert_both_report(f"Entry {LAST + 1} is bad", record.folder)


def test_only_an_earlier_head_shows_a_truncation_or_a_rewrite(record):
    record.log.cut_to(LAST - 1)
    assert_both_report(f"All {LAST - 1} entries", record.folder)
    assert verify(str(record.folder)).beyond_head
    assert "beyond HEAD" in by_script(record.folder)
    assert_both_report("No entry has the hash", record.folder, since=record.head + " ")
    assert "cut short" in by_command(record.folder, f"{LAST} {record.head}")
    record.log.append(record.key)
    assert_both_report("No entry has the hash", record.folder, since=record.head)
    assert by_command(record.folder, f"{LAST} {record.head}\n").startswith(f"Entry {LAST} is bad")


def test_a_release_still_binds_once_it_is_redacted(record, admin):
    log.append(draft_redaction(admin, 11, "Why"))
    export(record.folder)
    assert_both_report("All ", record.folder)
    record.log.file(RELEASED, BODY).unlink()
    assert_both_report(f"Entry {RELEASED} is bad", record.folder)


def test_the_command_catches_a_decision_that_the_site_logs_again(record):
    withheld = record.log.append(record.key, record.next_decision, withheld=True)
    record.log.file(withheld, BODY).unlink()
    record.log.append(record.key, record.log.file(3, BODY).read_bytes())
    assert "does not replace the decision" in by_command(record.folder)


def test_a_mirror_is_verified_over_http(record):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=record.folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever).start()
        try:
            root = f"http://127.0.0.1:{mirror.server_port}"
            assert [verify(f"{root}/an%20export{end}").head for end in ("", "/log/")] == [record.head] * 2
            record.log.file(3, BODY).unlink()
            assert by_command(f"{root}/an%20export").startswith("Entry 3 is bad")
            with pytest.raises(Refusal, match="no record at"):
                verify(root)
        finally:
            mirror.shutdown()


def test_a_redaction_while_a_record_is_being_verified_is_no_fault(record, admin, monkeypatch):
    read, waiting = sources._read, [3]

    def overtaken(folder, name, **limit):
        if name == "000002.json" and waiting:
            log.append(draft_redaction(admin, waiting.pop(), "Just now"))
            export(record.folder)
        return read(folder, name, **limit)

    monkeypatch.setattr(sources, "_read", overtaken)
    assert verify(str(record.folder)).entries == LAST + 1
