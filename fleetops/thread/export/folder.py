"""Writes an export's files: it locks the folder, replaces files atomically and signs their manifest."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fleetops.errors import Refusal
from fleetops.record import files, log, manifest, sshsig
from fleetops.record.format import HEAD, sha256
from fleetops.record.manifest import Manifest
from fleetops.record.models import Entry
from fleetops.record.verify_pages import signer_of
from fleetops.thread.views.caching import edition

STATE_FILE = ".export.json"
TOP_FILES = ("feed.atom", "llms.txt", "verify.sh", manifest.FILE, manifest.SIGNATURE)
OWN_NAMES = ("index.html", *manifest.FOLDERS, *TOP_FILES)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.written = self.removed = 0

    def read(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return None

    def put(self, name: str, content: bytes | None) -> None:
        """Writes a file, or removes it given None. It leaves an unchanged one alone, for rsync and git."""
        if self.read(name) == content:
            return
        if content is None:
            (self.path / name).unlink()
            self.removed += 1
            return
        self.replace(name, content)
        self.written += 1

    def claim(self) -> None:
        """Marks the folder as this record's export. Refuses if exporting would overwrite something else."""
        self._check_head()
        try:
            ours = json.loads(self.read(STATE_FILE) or b"")["log"] == log.log_id()
        except (ValueError, TypeError, KeyError):
            # A copy that lost its hidden files is still recognized by its HEAD.
            ours = (self.path / "log" / HEAD).exists()
        if not ours and (taken := [name for name in OWN_NAMES if (self.path / name).exists()]):
            raise Refusal(
                f"{self.path} contains {taken[0]} and is not an export of this record. Choose an "
                "empty folder."
            )
        if self.read(STATE_FILE) != (state := json.dumps({"log": log.log_id()}).encode()):
            self.replace(STATE_FILE, state)

    def replace(self, name: str, content: bytes) -> None:
        """Writes a file atomically, since a web server may be reading it."""
        (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (draft := self.path / ".export.draft").write_bytes(content)
        draft.replace(file)

    def _check_head(self) -> None:
        head = self.path / "log" / HEAD
        digest = head.read_text(errors="replace").split()[-1:] if head.exists() else []
        if digest and not (digest[0].isalnum() and Entry.objects.filter(digest=digest[0]).exists()):
            raise Refusal(
                f"{self.path} contains entries that are not in this record. Keep it, and choose "
                "an empty folder."
            )


@contextmanager
def lock_folder(path: Path) -> Iterator[Folder]:
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Folder(path)
        finally:
            os.close(descriptor)
    except BlockingIOError:
        raise Refusal(f"Another export is writing to {path}. Wait for it to finish.") from None
    except OSError as error:
        raise Refusal(
            f"Cannot write {error.filename or path}: {error.strerror}. Fix that, and export again."
        ) from None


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
