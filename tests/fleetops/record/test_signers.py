import pytest

from fleetops.access.permissions import Denied
from fleetops.errors import Refusal
from fleetops.fleets.decisions import decide
from fleetops.fleets.proposals import Proposal
from fleetops.record import signers
from fleetops.record.files import read_file
from fleetops.record.models import Entry
from fleetops.record.visibility import Reader
from tests.support.independent_verifier import ssh_accepts
from tests.support.records import verify_stored
from tests.support.ssh import make_key

ONE = Proposal(1, "Why")


@pytest.mark.slow
def test_after_both_kinds_of_key_rotate_old_entries_still_verify(admin, fleet, home, register_key, tmp_path):
    old, old_site_key = register_key(admin), home.signing_key.read_bytes()
    decide(admin, fleet, ONE, sign=old.sign)
    signers.retire_signer(admin, old.fingerprint())
    signers.rotate_site_key(admin)
    decide(admin, fleet, ONE, sign=register_key(admin, "-t", "ecdsa").sign)
    assert verify_stored(tmp_path).signed_by_authors == 2
    assert home.signing_key.read_bytes() != old_site_key
    assert (home.signing_key.stat().st_mode & 0o777, home.next_signing_key.exists()) == (0o600, False)
    for seq in (1, 9):
        names = ("allowed_signers", f"{seq:06}.json", f"{seq:06}.json.sig")
        assert ssh_accepts(tmp_path, *(read_file(Reader(), name) for name in names))


def test_only_an_active_key_of_the_author_signs(admin, fleet, make_user, register_key, tmp_path):
    retired, others = register_key(admin), register_key(make_user("maria"))
    signers.retire_signer(admin, retired.fingerprint())
    for key, cause in [
        (retired, "retired by entry 6"),
        (others, "belongs to maria"),
        (make_key(tmp_path), "not registered"),
    ]:
        with pytest.raises(Refusal, match=cause):
            decide(admin, fleet, ONE, sign=key.sign)
    assert (Entry.objects.count(), fleet.decision_in_force().floor) == (6, 2)


def test_a_key_is_added_once_and_by_its_owner_or_an_admin(admin, make_user, register_key):
    key, maria = register_key(admin), make_user("maria")
    public = signers.public_key_in(key.path.with_suffix(".pub").read_text())
    with pytest.raises(Denied):
        signers.add_signer(maria, admin, public)
    with pytest.raises(Denied):
        signers.retire_signer(maria, key.fingerprint())
    signers.retire_signer(admin, key.fingerprint())
    with pytest.raises(Refusal, match="only once"):
        signers.add_signer(maria, maria, public)
    with pytest.raises(Refusal, match="rotate-site"):
        signers.retire_signer(admin, Entry.objects.get(seq=1).content["log"])


@pytest.mark.slow
def test_a_rotation_cut_off_before_it_moved_the_file_is_finished_by_the_next_entry(
    admin, fleet, home, tmp_path
):
    old = home.signing_key.read_bytes()
    signers.rotate_site_key(admin)
    home.signing_key.rename(home.next_signing_key)
    home.signing_key.write_bytes(old)
    decide(admin, fleet, ONE)
    assert (verify_stored(tmp_path).entries, home.next_signing_key.exists()) == (5, False)
