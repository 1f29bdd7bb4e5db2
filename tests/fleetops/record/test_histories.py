"""Random histories, each exported as it grows."""

import random
import re
from contextlib import suppress

import pytest

from fleetops.errors import Refusal
from fleetops.fleets.configuration import FleetSettings, configure
from fleetops.fleets.decisions import decide
from fleetops.fleets.entries.notes import Note, respond, write_lesson
from fleetops.fleets.entries.redaction import draft_redaction, draft_release
from fleetops.fleets.proposals import Proposal
from fleetops.record import log, signers
from fleetops.record.figures import Level
from fleetops.record.format import SIGNERS
from fleetops.record.models import Kind
from fleetops.record.verify import VerificationError, verify
from tests.support.records import publish_shape, verify_stored

pytestmark = pytest.mark.slow

TEXTS = ["Quiet.", 'A "quote", a \\ and\na line', "naïve 🙂 \u2028", "</p> {{ }}"]


def steps(admin, fleets, register_key, chance):
    keys = [register_key(admin)]

    def fleet():
        return chance.choice(fleets)

    def entry():
        return chance.randint(1, log.head().seq)

    def note():
        return Note(chance.choice(TEXTS), [entry()], title="A title", verdict="right")

    def proposal():
        return Proposal(chance.randint(0, 3), chance.choice(TEXTS), [entry()])

    def change_own_key():
        signers.retire_signer(admin, keys[-1].fingerprint())
        keys.append(register_key(admin))

    return [
        lambda: decide(admin, fleet(), proposal()),
        lambda: decide(admin, fleet(), proposal(), sign=chance.choice(keys).sign),
        lambda: write_lesson(admin, fleet(), note()),
        lambda: respond(admin, chance.choice([Kind.REPLY, Kind.CORRECTION, Kind.OUTCOME]), entry(), note()),
        lambda: publish_shape(fleet()),
        lambda: configure(admin, fleet(), FleetSettings(level=chance.choice(Level.values)), "Why"),
        lambda: log.append(draft_redaction(admin, entry(), "Why")),
        lambda: log.append(draft_redaction(admin, fleet().decision_in_force().entry_id, "Why")),
        lambda: log.append(draft_release(admin, fleet(), [], "Why")),
        lambda: signers.rotate_site_key(admin),
        change_own_key,
    ]


def bytes_that_count(file):
    """Both verifiers rebuild the signers from the entries, and read none of that file's comments."""
    content = file.read_bytes()
    comments = re.finditer(rb"(?m)^#(.*)", content if file.name == SIGNERS else b"")
    return sorted(set(range(len(content))).difference(*(range(*each.span(1)) for each in comments)))


@pytest.mark.any_database
@pytest.mark.parametrize("seed", range(2))
def test_any_history_verifies_and_no_file_can_have_a_byte_changed(
    admin, make_fleet, register_key, tmp_path, seed
):
    chance = random.Random(seed)
    possible = steps(admin, [make_fleet(level, level=level) for level in Level.values], register_key, chance)
    for _ in range(2):
        for step in chance.sample(possible, len(possible)):
            with suppress(Refusal):
                step()
        assert verify_stored(tmp_path).entries == log.head().seq
    assert log.head().seq > 22
    for file in sorted((tmp_path / "export/log").iterdir()):
        if file.suffix != ".html":
            changed = bytearray(sound := file.read_bytes())
            changed[chance.choice(bytes_that_count(file))] ^= 1 << chance.randrange(8)
            file.write_bytes(changed)
            with pytest.raises(VerificationError):
                verify(str(tmp_path / "export"))
            file.write_bytes(sound)
