"""Writes an export's pages, and the signed manifest that lists them."""

from contextlib import suppress

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fleetops.record import files, manifest, sshsig
from fleetops.record.format import HEAD, sha256
from fleetops.record.manifest import Manifest
from fleetops.record.models import Entry
from fleetops.record.verify_pages import signer_of
from fleetops.thread.export.folder import Folder
from fleetops.thread.views.caching import edition


class SignedPages:
    """Writes pages, and tracks their hashes for the manifest.

    The folder may have been edited, so a hash comes only from a page just rendered or from a signed manifest.
    """

    def __init__(self, folder: Folder, head: Entry, key: Ed25519PrivateKey, hashes: dict[str, str]) -> None:
        self.folder, self.head, self.hashes = folder, head, hashes
        self._key, self._is_updating = key, False

    def put(self, name: str, content: bytes) -> None:
        self.hashes[name] = sha256(content)
        if self.folder.read(name) != content:
            self.mark_as_updating()
            self.folder.put(name, content)

    def remove_obsolete(self) -> None:
        """Removes pages that are no longer needed, such as the last of a list that a redaction shortened."""
        for name in list(manifest.non_record_files(self.folder.path)):
            if name not in self.hashes and manifest.PAGE_NAME.fullmatch(name):
                self.mark_as_updating()
                self.folder.put(name, None)

    def mark_as_updating(self) -> None:
        """Signs an "updating" manifest, so that verifiers do not mistake this export for an edited one."""
        if not self._is_updating:
            self._sign(None)
        self._is_updating = True

    def finish(self) -> None:
        self._sign(self.hashes)

    def _sign(self, hashes: dict[str, str] | None) -> None:
        content = Manifest(self.head.seq, self.head.digest, edition(), hashes).encode()
        signature = sshsig.sign(self._key, content, manifest.NAMESPACE)
        for name, each in ((manifest.FILE, content), (manifest.SIGNATURE, signature)):
            if self.folder.read(name) != each:
                self.folder.replace(name, each)


def previous_export(folder: Folder, key: Ed25519PrivateKey) -> tuple[int, dict[str, str]]:
    """The last export's head and page hashes, or (0, {}) if every page must be rendered again."""
    content, signature = (folder.read(name) or b"" for name in (manifest.FILE, manifest.SIGNATURE))
    # Trust only the current key, because a retired one may have been stolen.
    is_ours = signer_of(content, signature) == sshsig.public_key_of(key).fingerprint
    if is_ours and (last := Manifest.decode(content)) and last.hashes and last.edition == edition():
        with suppress(Entry.DoesNotExist):
            if folder.read(f"log/{HEAD}") == files.head_file(Entry.objects.get(digest=last.head)):
                return last.seq, last.hashes
    return 0, {}
