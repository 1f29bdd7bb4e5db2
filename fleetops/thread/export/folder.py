"""Writes an export's files: it locks the folder, replaces files atomically and signs their manifest."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fleetops.errors import Refusal
from fleetops.record import log, manifest
from fleetops.record.format import HEAD
from fleetops.record.models import Entry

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
