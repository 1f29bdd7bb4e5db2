import json

import pytest
from django.core.management import CommandError

from fleetops.access.keys import create_key
from fleetops.access.models import User
from fleetops.errors import Refusal
from fleetops.fleets.entries import redaction
from fleetops.record import log
from fleetops.record.models import Entry, Signer
from tests.support.commands import run
from tests.support.ssh import make_key


def test_an_agent_is_named_with_the_person_who_is_responsible_for_it(client, fleet):
    run("user add sizer --agent-of admin")
    run("grant sizer decide")
    run("decide chat --fixed 1 --why Quiet --as sizer")
    assert log.head().content["author"] == {"name": "sizer", "type": "agent", "responsible": "admin"}
    assert "sizer (an agent; admin is responsible for it)" in client.get("/entries/4/").text
    with pytest.raises(Refusal, match="agent too"):
        run("user add second --agent-of sizer")


def test_removing_a_user_and_a_fleet_loses_no_entry(client, admin, fleet, tmp_path):
    key = make_key(tmp_path)
    run(f"user add maria --ssh-key {key.path}.pub")
    run("grant maria decide")
    run(f"decide chat --fixed 1 --why Quiet --key {key.path}")
    api_key = create_key(admin, User.objects.get(username="maria"), ["decide"])
    run("user remove maria")
    run("fleet remove chat")
    assert Signer.objects.get(principal="maria").retired_id == 6
    assert client.get("/api/", headers={"Authorization": f"Bearer {api_key}"}).status_code == 401
    with pytest.raises(Refusal, match="was removed"):
        run("user add maria")
    with pytest.raises(Refusal, match="only admin"):
        run("user remove admin")
    User.objects.filter(username="maria").delete()
    assert f"signed by maria, <code>{key.fingerprint()}" in client.get("/entries/5/").text
    run(f"export {tmp_path / 'copy'}")
    verified = json.loads(run(f"verify {tmp_path / 'copy'} --json"))
    assert (verified["entries"], verified["without_body"]) == (7, 0)


def test_a_bad_key_file_adds_no_user(admin, tmp_path):
    with pytest.raises(Refusal, match="private key"):
        run(f"user add maria --ssh-key {make_key(tmp_path).path}")
    assert User.objects.count() == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_utf_8_is_read_with_or_without_a_byte_order_mark(fleet, tmp_path, encoding):
    (file := tmp_path / "lesson.md").write_bytes("Größe\r\n\r\n- 大\r\n".encode(encoding))
    run(f"lesson chat --title Title --text-file {file}")
    assert log.head().content["text"] == "Größe\n\n- 大"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Größe", "cp1252"), ("Größe", "utf-16"), ("Size", "utf-16-le"), ("Size", "utf-16-be")],
)
def test_another_encoding_is_refused_with_the_remedy(fleet, tmp_path, text, encoding):
    (file := tmp_path / "why").write_text(text, encoding=encoding)
    with pytest.raises(CommandError, match=r"not UTF-8 text\. Save it again, and choose the encoding UTF-8"):
        run(f"decide chat --fixed 1 --why-file {file}")


def test_a_huge_text_file_is_refused(fleet, tmp_path):
    (file := tmp_path / "why").write_bytes(b"x" * 10**6)
    with pytest.raises(CommandError, match="64 KiB"):
        run(f"decide chat --fixed 1 --why-file {file}")


def test_releasing_all_takes_as_many_entries_as_it_needs(make_fleet, monkeypatch):
    monkeypatch.setattr(redaction, "MAX_RELEASED", 2)
    make_fleet("chat", level="private")
    assert "withheld from the public" in run("outcome 3 --verdict wrong --text Text")
    run("release chat --all --why Launched")
    assert [entry.content["releases"] for entry in Entry.objects.filter(seq__gt=4).order_by("seq")] == [
        [2, 3],
        [4],
    ]
