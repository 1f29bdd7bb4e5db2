"""Reads and writes the backup file, a ZIP archive with a manifest. docs/operations.md has the format."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import BinaryIO
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

import msgspec

from fleetops.errors import Refusal
from fleetops.storage import schema

FORMAT = 1
MANIFEST = "fleetops-backup.json"
SECRET_KEY, SIGNING_KEYS, TABLES = "secret_key", "signing_keys/", "tables/"
MAX_MANIFEST_BYTES = 2**20
# All that zipfile and msgspec raise on a damaged file.
DAMAGE = (BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError, OSError, msgspec.MsgspecError)


class Versioned(msgspec.Struct):
    format: int


class BackupManifest(Versioned):
    fleetops: str
    made_at: datetime
    log: str
    entries: int
    head: str
    migrations: list[schema.Migration]
    sha256: dict[str, str] = {}


@dataclass(frozen=True)
class Backup:
    manifest: BackupManifest
    archive: ZipFile

    def signing_keys(self) -> list[bytes]:
        return [self.archive.read(name) for name in self.manifest.sha256 if name.startswith(SIGNING_KEYS)]


def write(file: BinaryIO, manifest: BackupManifest, parts: Iterable[tuple[str, Iterable[bytes]]]) -> None:
    """Writes each named part, and then the manifest with the parts' hashes."""
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, chunks in parts:
            digest = hashlib.sha256()
            with archive.open(name, "w", force_zip64=True) as part:
                for chunk in chunks:
                    digest.update(chunk)
                    part.write(chunk)
            manifest.sha256[name] = digest.hexdigest()
        archive.writestr(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))


@contextmanager
def open_verified(path: Path) -> Iterator[Backup]:
    """Opens a backup after checking every part against its hash in the manifest."""
    with _open(path) as backup:
        schema.require_known(str(path), backup.manifest.migrations)
        for name in dict.fromkeys([SECRET_KEY, *backup.manifest.sha256]):
            with suppress(*DAMAGE), backup.archive.open(name) as part:
                digest = hashlib.file_digest(part, "sha256").hexdigest()  # type: ignore[call-overload]
                if digest == backup.manifest.sha256[name]:
                    continue
            raise Refusal(f"{path} is damaged, in {name!r}. Nothing was changed. Use another copy.")
        yield backup


def head_of(path: Path) -> str | None:
    """The hash of a backup's last entry, or None if the file is not a backup."""
    with suppress(Refusal), _open(path) as backup:
        return backup.manifest.head
    return None


@contextmanager
def _open(path: Path) -> Iterator[Backup]:
    try:
        if not path.is_file():
            raise Refusal(f"There is no file {path}. Give one that `fleetops backup` wrote.")
        file = path.open("rb")
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    with file:
        try:
            archive = ZipFile(file)
            text = archive.open(MANIFEST).read(MAX_MANIFEST_BYTES)
            if (found := msgspec.json.decode(text, type=Versioned).format) != FORMAT:
                raise Refusal(
                    f"{path} is in format {found}, and needs a newer fleetops. Nothing was changed."
                )
            manifest = msgspec.json.decode(text, type=BackupManifest)
        except DAMAGE:
            raise Refusal(
                f"{path} is cut short, damaged, or not a fleetops backup. Nothing was changed. "
                "Give a complete file that `fleetops backup` wrote."
            ) from None
        yield Backup(manifest, archive)
