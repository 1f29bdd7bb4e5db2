"""Writes a backup from a snapshot of the database, which may be in use and at any schema version."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from django.apps.registry import Apps
from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.record import site_key
from fleetops.record.format import SITE
from fleetops.storage import archive, tables, temp_files
from fleetops.storage.schema import Schema, describe_database, models_at
from fleetops.terminal import with_progress
from serving.system.files import replacing


def has_site(schema: Schema) -> bool:
    """Whether the record has an entry. A first run that failed leaves tables but no entry."""
    return schema.has_record and models_at(schema.applied).get_model("record.Entry")._base_manager.exists()


def path_in_home(name: str) -> Path:
    settings.HOME.backups.mkdir(mode=0o700, exist_ok=True)
    return Path(settings.HOME.backups, f"{name}.fleetops")


def write_in_home(name: str) -> Path:
    write(path := path_in_home(name))
    return path


def write(path: Path, extra_keys: Mapping[str, bytes] | None = None) -> archive.BackupManifest:
    temp_files.clear(path.resolve().parent)
    # The keys are read before and during the snapshot, because a key rotation may be running.
    keys = site_key.stored_keys() | dict(extra_keys or {})
    with _snapshot():
        if not has_site(schema := Schema.of_database()):
            raise Refusal(f"There is no site in {describe_database()} to back up.")
        apps, keys = models_at(schema.applied), keys | site_key.stored_keys()
        manifest = _manifest(apps, schema)
        signer = apps.get_model("record.Signer")._base_manager.get(principal=SITE, retired=None)
        if signer.fingerprint not in keys:
            raise site_key.wrong_key_error(signer.fingerprint)
        entries = apps.get_model("record.Entry")._base_manager
        if path.exists() and not entries.filter(digest=archive.head_of(path)).exists():
            raise Refusal(f"{path} exists and is not an earlier backup of this site. Choose another name.")
        try:
            with replacing(path.resolve()) as file:
                archive.write(file, manifest, _parts(apps, keys))
        except OSError as error:
            raise Refusal(f"Cannot write the backup {path}: {error.strerror}. Nothing was changed.") from None
    return manifest


def _parts(apps: Apps, keys: Mapping[str, bytes]) -> Iterator[tuple[str, Iterable[bytes]]]:
    models = tables.backed_up(apps)
    for name in with_progress("Backing up", models, len(models), "tables"):
        yield f"{archive.TABLES}{name}.jsonl", tables.dump(models[name])
    # The keys go last, so that a partial file left by a killed backup is unlikely to contain them.
    # The secret key may be missing: a site that has lost it has lost only its login sessions.
    secret_key = settings.HOME.secret_key
    yield archive.SECRET_KEY, [secret_key.read_bytes()] if secret_key.exists() else []
    for number, pem in enumerate(keys.values(), 1):
        yield f"{archive.SIGNING_KEYS}{number}", [pem]


def _manifest(apps: Apps, schema: Schema) -> archive.BackupManifest:
    head = apps.get_model("record.Entry")._base_manager.latest("seq")
    return archive.BackupManifest(
        format=archive.FORMAT,
        fleetops=version("fleetops"),
        made_at=timezone.now(),
        log=apps.get_model("record.Signer")._base_manager.get(added=1).fingerprint,
        entries=head.seq,
        head=head.digest,
        migrations=sorted(schema.applied),
    )


@contextmanager
def _snapshot() -> Iterator[None]:
    """A consistent read-only view of the database, which blocks no writer."""
    if connection.in_atomic_block:
        yield
    elif connection.vendor == "sqlite":
        # Not atomic(), which is configured to take SQLite's write lock.
        connection.cursor().execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            connection.cursor().execute("ROLLBACK")
    else:
        with transaction.atomic():
            connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield
