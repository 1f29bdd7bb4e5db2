import random
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from fleetops.errors import Refusal
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.decisions import decide
from fleetops.fleets.entries.notes import Note, respond, write_lesson
from fleetops.fleets.entries.redaction import draft_redaction, draft_release
from fleetops.fleets.lifecycle import remove_fleet
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.record.models import Kind
from fleetops.record.signers import rotate_site_key
from fleetops.record.verify import verify
from fleetops.thread.export import writer
from fleetops.thread.export.folder import Folder, lock_folder
from fleetops.thread.export.writer import export
from fleetops.thread.pages import listing
from tests.support.crawling import Addresses, links_in
from tests.support.records import publish_shape

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def short_pages(monkeypatch):
    monkeypatch.setattr(listing, "PAGE_LENGTH", 3)
    for module in (writer, writer):
        monkeypatch.setattr(module, "ARCHIVE_PAGE_LENGTH", 4)


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_links_are_relative_and_lead_from_the_front_page_to_every_page(admin, make_fleet, tmp_path, settings):
    for fleet in (make_fleet("chat"), make_fleet("Chat"), make_fleet("llama3:8b")):
        for _ in range(4):
            publish_shape(fleet)
        write_lesson(admin, fleet, Note("See [this](/entries/2/).", title="Title"))
    export(folder := tmp_path / "a copy")
    waiting, reached = [folder / "index.html"], set()
    while waiting:
        if (file := waiting.pop()) not in reached:
            reached.add(file)
            text = file.read_text()
            assert settings.PUBLIC_URL not in text
            if file.suffix == ".html":
                assert all(address.startswith(".") for address in Addresses(text).found), file
                waiting += [Path(unquote(urlsplit(url).path)) for url in links_in(text, file.as_uri())]
    assert {folder / f"entries/{seq}/index.html" for seq in range(1, 23)} <= reached
    names = [str(name).lower() for name in contents(folder)]
    assert len(set(names)) == len(names)
    assert ":" not in "".join(names)


@pytest.mark.parametrize("seed", range(2))
def test_an_export_kept_up_to_date_equals_a_fresh_one(admin, make_fleet, tmp_path, seed):
    chance, fleets = random.Random(seed), [make_fleet("one"), make_fleet("two", level="private")]

    def earlier():
        return chance.randint(2, log.head().seq)

    steps = [
        lambda fleet: decide(admin, fleet, Proposal(chance.randrange(4), "Why", [earlier()])),
        lambda fleet: decide(admin, fleet, Proposal(1, "Why")),
        lambda fleet: respond(
            admin, Kind.OUTCOME, fleet.decision_in_force().entry_id, Note("So", verdict="right")
        ),
        lambda fleet: respond(admin, chance.choice([Kind.REPLY, Kind.CORRECTION]), earlier(), Note("Text")),
        lambda fleet: [publish_shape(fleet) for _ in range(3)],
        lambda fleet: configure(
            admin, fleet, FleetSettings(level="lessons" if fleet.level == "private" else "private")
        ),
    ] * 4 + [
        lambda fleet: log.append(draft_redaction(admin, fleets[0].decision_in_force().entry_id, "Why")),
        lambda fleet: log.append(draft_release(admin, fleets[1], [], "Why")),
        lambda fleet: rotate_site_key(admin),
    ]
    chance.shuffle(steps)
    for number, step in enumerate([*steps, lambda fleet: remove_fleet(admin, fleet, "Done")]):
        step(chance.choice(fleets))
        export(tmp_path / "kept")
        if number % 3 == 0:
            export(fresh := tmp_path / str(number))
            assert contents(tmp_path / "kept") == contents(fresh)
    assert verify(str(tmp_path / "kept")).entries == log.head().seq


def test_only_what_a_new_entry_touches_is_rendered_again(admin, fleet, tmp_path, monkeypatch):
    for _ in range(20):
        publish_shape(fleet)
    export(tmp_path / "copy")
    assert export(tmp_path / "copy").written == 0
    respond(admin, Kind.REPLY, 5, Note("Text"))
    drawn, put = [], Folder.put
    monkeypatch.setattr(
        Folder, "put", lambda self, name, content: (drawn.append(name), put(self, name, content))
    )
    export(tmp_path / "copy")
    assert [name for name in drawn if name.startswith("entries")] == [
        "entries/5/index.html",
        "entries/24/index.html",
    ]
    assert "archive/all-4.html" not in drawn


def test_an_export_that_was_cut_off_or_damaged_is_made_whole(admin, fleet, tmp_path, monkeypatch):
    export(kept := tmp_path / "kept")
    log.append(draft_redaction(admin, 3, "Why"))
    with monkeypatch.context() as patch:
        patch.setattr(writer, "_write_entry", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            export(kept)
    assert verify(str(kept)).without_body == 1
    export(kept)
    assert not [name for name, content in contents(kept).items() if b"To begin with" in content]
    shutil.rmtree(kept / "entries/2")
    assert export(kept, everything=True).written == 1


def test_an_export_destroys_nothing(fleet, tmp_path):
    (folder := tmp_path / "www").mkdir()
    (folder / "CNAME").write_text("mine")
    (folder / "index.html").write_text("mine")
    with pytest.raises(Refusal, match=r"contains index\.html"):
        export(folder)
    (folder / "index.html").unlink()
    export(folder)
    assert (folder / "CNAME").read_text() == "mine"
    with lock_folder(folder), pytest.raises(Refusal, match="Another export"):
        export(folder)
    with pytest.raises(Refusal, match="Cannot write"):
        export(folder / "CNAME")
    (folder / "log/HEAD").write_text(f"9 {'0' * 64}\n")
    with pytest.raises(Refusal, match="entries that are not in this record"):
        export(folder)
