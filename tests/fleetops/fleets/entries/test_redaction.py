from pathlib import Path

import pytest
from django.db import connection

from fleetops.errors import Refusal
from fleetops.fleets.decisions import decide
from fleetops.fleets.entries.redaction import draft_redaction, draft_release
from fleetops.fleets.proposals import Proposal
from fleetops.record import log
from fleetops.record.files import read_file
from fleetops.record.visibility import Reader
from tests.support.records import verify_stored


def test_a_redaction_deletes_body_and_signature_and_leaves_the_size_in_force(
    admin, fleet, register_key, tmp_path
):
    seq = decide(admin, fleet, Proposal(3, "MARKER"), sign=register_key(admin).sign).entry_id
    redaction = log.append(draft_redaction(admin, seq, "It named a customer."))
    assert [read_file(Reader.of(admin), f"{seq:06}.body.json{end}") for end in ("", ".sig")] == [None, None]
    assert fleet.decision_in_force().size == redaction.content["size"] == {"floor": 3, "ceiling": 3}
    assert decide(admin, fleet, Proposal(1, "On")).entry.content["previous_size"]["floor"] == 3
    assert verify_stored(tmp_path).without_body == 1


def test_redacted_text_is_gone_from_sqlites_files(committing, admin, fleet, settings):
    if connection.vendor != "sqlite":
        pytest.skip("PostgreSQL keeps old rows until it reuses their space")
    seq = decide(admin, fleet, Proposal(3, "MARKER " * 3000)).entry_id
    log.append(draft_redaction(admin, seq, "Why"))
    database = Path(connection.settings_dict["NAME"])
    assert not [
        file for file in database.parent.glob(f"{database.name}*") if b"marker " in file.read_bytes().lower()
    ]


@pytest.mark.parametrize(
    ("seq", "cause"),
    [(1, "key entry"), (2, "configuration in force"), (3, "already redacted"), (10**30, "no entry")],
)
def test_what_cannot_be_redacted(admin, fleet, seq, cause):
    log.append(draft_redaction(admin, 3, "Why"))
    with pytest.raises(Refusal, match=cause):
        draft_redaction(admin, seq, "Why")


def test_a_release_publishes_the_entries_that_it_names_and_no_others(admin, make_fleet, tmp_path):
    private, other = make_fleet("private", level="private"), make_fleet("other", level="private")
    with pytest.raises(Refusal, match="not a withheld entry of private"):
        draft_release(admin, private, [other.configuration_id], "Why")
    log.append(draft_release(admin, private, [3], "Why"))
    assert [seq for seq in range(1, 7) if read_file(Reader(), f"{seq:06}.body.json")] == [1, 3, 6]
    assert log.append(draft_release(admin, private, [], "The rest")).content["releases"] == [2]
    assert verify_stored(tmp_path).without_body == 2
