"""A backup as a file: a ZIP archive with each part's hash. docs/operations.md has the format."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
DAMAGE = (BadZipFile, zlib.error, EOFError, KeyError, ValueError, NotImplementedError, RuntimeError, OSError)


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


class Writer:
    def __init__(self, archive: ZipFile, manifest: BackupManifest) -> None:
        self._archive, self._manifest = archive, manifest

    def add(self, name: str, pieces: Iterable[bytes]) -> None:
        digest = hashlib.sha256()
        with self._archive.open(name, "w", force_zip64=True) as part:
            for piece in pieces:
                digest.update(piece)
                part.write(piece)
        self._manifest.sha256[name] = digest.hexdigest()


@contextmanager
def writing(file: BinaryIO, manifest: BackupManifest) -> Iterator[Writer]:
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        yield Writer(archive, manifest)
        archive.writestr(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))


@dataclass(frozen=True)
class Backup:
    manifest: BackupManifest
    archive: ZipFile

    def names(self, folder: str) -> list[str]:
        return [name for name in self.manifest.sha256 if name.startswith(folder)]


@contextmanager
def opened(path: Path) -> Iterator[Backup]:
    """Every byte has been checked."""
    with _unzipped(path) as archive:
        manifest = _manifest_in(archive, path)
        schema.check_known(str(path), manifest.migrations)
        for name in dict.fromkeys([SECRET_KEY, *manifest.sha256]):
            try:
                with archive.open(name) as part:
                    digest = hashlib.file_digest(part, "sha256").hexdigest()  # type: ignore[call-overload]
                is_whole = digest == manifest.sha256[name]
            except DAMAGE:
                is_whole = False
            if not is_whole:
                raise Refusal(f"{path} is damaged, in {name!r}. Nothing was changed. Use another copy.")
        yield Backup(manifest, archive)


def head_of(path: Path) -> str | None:
    """None if the file is no backup."""
    try:
        with _unzipped(path) as archive:
            return _manifest_in(archive, path).head
    except Refusal:
        return None


def _unzipped(path: Path) -> ZipFile:
    try:
        if not path.is_file():
            raise Refusal(f"There is no file {path}. Give one that `fleetops backup` wrote.")
        with path.open("rb") as file:
            is_begun = file.read(2) == b"PK"
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return ZipFile(path)
    except DAMAGE:
        fault = "is cut short or damaged" if is_begun else "is not a fleetops backup"
        raise Refusal(f"{path} {fault}. Nothing was changed. Give a file that `backup` wrote.") from None


def _manifest_in(archive: ZipFile, path: Path) -> BackupManifest:
    if MANIFEST not in archive.namelist():
        raise Refusal(
            f"{path} is not a fleetops backup. Nothing was changed. Give a file that `backup` wrote."
        )
    try:
        with archive.open(MANIFEST) as part:
            stated = part.read(MAX_MANIFEST_BYTES)
        if (found := msgspec.json.decode(stated, type=Versioned).format) != FORMAT:
            raise Refusal(f"{path} is in format {found}, which needs a newer fleetops. Nothing was changed.")
        return msgspec.json.decode(stated, type=BackupManifest)
    except (*DAMAGE, msgspec.MsgspecError):
        raise Refusal(f"{path} is damaged, in its manifest. Nothing was changed. Use another copy.") from None
