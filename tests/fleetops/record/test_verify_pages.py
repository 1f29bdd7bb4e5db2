"""Both verifiers, on exports whose pages were tampered with."""

import functools
import http.server
import json
import shutil
import subprocess
import threading

import pytest

from fleetops.errors import Refusal
from fleetops.fleets.entries.notes import Note, write_lesson
from fleetops.fleets.entries.redaction import draft_redaction
from fleetops.fleets.models import Fleet
from fleetops.record import files, log, manifest, site_key, sources, sshsig
from fleetops.record.format import ENTRY_NAMESPACE, sha256
from fleetops.record.signers import rotate_site_key
from fleetops.record.verify import VerificationError, verify
from fleetops.thread.export import writer
from fleetops.thread.export.writer import export
from tests.support.commands import run
from tests.support.released import RELEASES

pytestmark = pytest.mark.slow

PAGE = "entries/3/index.html"
NO_PAGES = "Not checked: any page"


@pytest.fixture
def folder(admin, make_observed, tmp_path):
    make_observed("Chat:8b", 24)
    export(folder := tmp_path / "an export")
    return folder


@pytest.fixture
def add_entry(admin, folder):
    return lambda: write_lesson(admin, Fleet.objects.get(), Note("Text", title="Title"))


def assert_both_report(passes, words, folder, *flags):
    try:
        command = True, run(f"verify '{folder}' {' '.join(flags)}")
    except VerificationError as invalid:
        command = False, str(invalid)
    done = subprocess.run(["bash", files.VERIFY_SCRIPT, folder, *flags], capture_output=True, text=True)
    for passed, message in (command, (done.returncode == 0, done.stdout + done.stderr)):
        assert (passed, words in message, "entries verify" in message) == (passes, True, passes), message


def edit(folder, name=PAGE):
    before = (folder / name).read_bytes()
    (folder / name).write_bytes(after := before.replace(b"24 replicas", b"240 replicas"))
    assert before != after
    return before, after


def edit_with_the_manifest(folder, key=None, namespace=manifest.NAMESPACE):
    before, after = (sha256(each).encode() for each in edit(folder))
    (folder / manifest.FILE).write_bytes(
        content := (folder / manifest.FILE).read_bytes().replace(before, after)
    )
    if key:
        (folder / manifest.SIGNATURE).write_bytes(sshsig.sign(key, content, namespace))


def add(folder, name):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("240 replicas")


def delete(folder, *names):
    for name in names:
        (folder / name).unlink()


def test_a_sound_export_has_every_file_checked(folder):
    count = sum(path.is_file() for path in folder.rglob("*")) - len([*folder.glob("log/0*")]) - 5
    for given in (folder, folder / "log"):
        assert_both_report(True, f"All {count} pages", given, "--require-pages")
    assert verify(str(folder), since=log.head().digest).not_checked == []
    assert_both_report(True, "Not checked: whether this is the record that you saw", folder)


def test_both_name_what_was_done(folder, home, tmp_path, subtests):
    key, foreign = site_key.load(home.signing_key), site_key.create(tmp_path / "other")
    damage = [
        ("index.html is missing, or is not the file", lambda f: edit(f, "index.html")),
        ("feed.atom is missing, or", lambda f: edit(f, "feed.atom")),
        ("static/style.css is missing, or", lambda f: add(f, "static/style.css")),
        (f"{PAGE} is missing", lambda f: delete(f, PAGE)),
        ('"entries/4/index.html" is named like a page', lambda f: add(f, "entries/4/index.html")),
        ('"fleets/x/index.html" is named like a page', lambda f: add(f, "fleets/x/index.html")),
        ("not signed by the site's current key", edit_with_the_manifest),
        ("not signed by the site's current key", lambda f: edit_with_the_manifest(f, foreign)),
        ("not signed by the site's current key", lambda f: edit_with_the_manifest(f, key, ENTRY_NAMESPACE)),
        ("not signed by the site's current key", lambda f: delete(f, manifest.SIGNATURE)),
        ("this export had one", lambda f: delete(f, manifest.FILE, "log/index.html")),
        ("this export had one", lambda f: delete(f, manifest.FILE, manifest.SIGNATURE)),
        ("this export had one", lambda f: add(f, manifest.FILE)),
    ]
    for number, (message, do) in enumerate(damage):
        with subtests.test(f"{number}: {message}"):
            do(copy := shutil.copytree(folder, tmp_path / str(number)))
            assert_both_report(False, message, copy)
            export(copy, everything=True)
            assert verify(str(copy)).pages == verify(str(folder)).pages


def test_with_every_trace_of_the_manifest_gone_the_result_is_not_clean(folder):
    edit(folder)
    delete(folder, manifest.FILE, manifest.SIGNATURE, "log/index.html")
    assert_both_report(True, NO_PAGES, folder)
    assert_both_report(False, NO_PAGES, folder, "--require-pages")
    assert json.loads(run(f"verify '{folder}' --json"))["pages"] is None


def test_older_pages_with_their_manifest_do_not_pass_for_a_later_head(folder, add_entry, tmp_path):
    older = shutil.copytree(folder, tmp_path / "older")
    add_entry()
    export(folder)
    shutil.copytree(
        folder / "log", older / "log", ignore=shutil.ignore_patterns("*.html"), dirs_exist_ok=True
    )
    assert_both_report(False, "signed for another head, at entry 3", older)
    export(older)
    assert (older / manifest.FILE).read_bytes() == (folder / manifest.FILE).read_bytes()


def test_a_retired_key_signs_no_page(folder, admin, home):
    retired = site_key.load(home.signing_key)
    rotate_site_key(admin)
    export(folder)
    assert_both_report(True, "pages and other files", folder)
    edit_with_the_manifest(folder, retired)
    assert_both_report(False, "not signed by the site's current key", folder)
    export(folder)
    assert "240 replicas" not in (folder / PAGE).read_text()


@pytest.mark.parametrize("tamper", [edit, edit_with_the_manifest])
def test_an_update_never_signs_an_edited_page(folder, add_entry, tamper):
    tamper(folder)
    forged = sha256((folder / PAGE).read_bytes())
    for _ in range(2):
        export(folder)
        assert forged not in (folder / manifest.FILE).read_text()
        add_entry()


def test_an_export_needs_the_sites_key(folder, home, tmp_path):
    site_key.create(home.signing_key)
    with pytest.raises(Refusal, match="is not the key that signs this record"):
        export(folder)
    assert verify(str(folder)).pages


def test_other_files_and_absent_bodies_are_named_and_other_files_are_kept(folder, admin):
    theirs = ["CNAME", ".git/objects/a", "entries/3/index.htm", "log/a\nb.html"]
    for name in theirs:
        add(folder, name)
    log.append(draft_redaction(admin, 3, "Why"))
    export(folder)
    assert_both_report(
        True, r'did not sign (4), such as ".git", "CNAME", "entries/3/index.htm", "log/a\nb.html".', folder
    )
    assert_both_report(True, "Not checked: the bodies of withheld or redacted entries (1)", folder)


def test_an_export_that_was_cut_off_says_so_until_the_next(folder, add_entry, monkeypatch):
    add_entry()
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_write_front", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            export(folder)
    assert_both_report(True, "being updated, or was cut off", folder)
    assert_both_report(False, NO_PAGES, folder, "--require-pages")
    edit(folder)
    export(folder)
    assert_both_report(True, "pages and other files", folder)
    assert "240 replicas" not in (folder / PAGE).read_text()


def test_an_update_during_the_check_is_not_taken_for_an_edit(folder, add_entry, monkeypatch):
    read, waiting = sources._read, [add_entry]

    def overtaken(top, name, **limit):
        if name == PAGE and waiting:
            waiting.pop()()
            export(folder)
        return read(top, name, **limit)

    monkeypatch.setattr(sources, "_read", overtaken)
    found = verify(str(folder))
    assert (found.pages, "being updated" in found.not_checked[0]) == (None, True)


def test_a_mirrors_pages_are_checked_over_http(folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever).start()
        try:
            found = verify(url := f"http://127.0.0.1:{mirror.server_port}/an%20export/")
            assert (found.pages, "does not list" in found.not_checked[0]) == (verify(str(folder)).pages, True)
            edit(folder)
            with pytest.raises(VerificationError, match=PAGE):
                verify(url)
        finally:
            mirror.shutdown()


def test_a_running_sites_pages_are_said_to_be_unchecked(served, admin):
    assert NO_PAGES in run(f"verify {served}")


def test_the_first_releases_export_and_script_go_on_working(folder, tmp_path):
    shutil.unpack_archive(RELEASES[0] / "export.tar.gz", old := tmp_path / "old", filter="data")
    assert_both_report(True, NO_PAGES, old)
    done = subprocess.run(["bash", old / "verify.sh", folder], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("All 3 entries verify")
