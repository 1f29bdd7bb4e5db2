"""Writing a backup, from one moment of a database that is in use, and of whatever version."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from django.apps.registry import Apps
from django.conf import settings
from django.db import connection, transaction
from django.utils import timezone

from fleetops.errors import Refusal
from fleetops.progress import counting
from fleetops.record import site_key
from fleetops.record.format import SITE
from fleetops.storage import archive, tables, temp_files
from fleetops.storage.schema import Schema, describe_database, models_at
from serving.system.files import replacing

ENDING = ".fleetops"


def holds_a_site(schema: Schema) -> bool:
    """Not so after a first run that failed."""
    if not schema.has_record:
        return False
    return bool(models_at(schema.applied).get_model("record.Entry")._base_manager.exists())


def path_in_home(name: str) -> Path:
    settings.HOME.backups.mkdir(mode=0o700, exist_ok=True)
    return Path(settings.HOME.backups, name + ENDING)


def write_in_home(name: str) -> Path:
    write(path := path_in_home(name))
    return path


def write(path: Path, more_keys: Mapping[str, bytes] | None = None) -> archive.BackupManifest:
    temp_files.clear(path.resolve().parent)
    # The keys are read on both sides of the moment, since a rotation may run beside this.
    keys = site_key.in_home() | dict(more_keys or {})
    with _one_moment():
        if not holds_a_site(schema := Schema.of_database()):
            raise Refusal(f"There is no site in {describe_database()} to back up.")
        apps, keys = models_at(schema.applied), keys | site_key.in_home()
        manifest = _manifest(apps, schema)
        good = apps.get_model("record.Signer")._base_manager.get(principal=SITE, retired=None).fingerprint
        if good not in keys:
            raise site_key.not_the_key(good)
        if path.exists():
            _check_outdated(path, apps)
        try:
            with replacing(path.resolve()) as file, archive.writing(file, manifest) as parts:
                lasting = tables.lasting(apps)
                for name in counting("Backing up", lasting, len(lasting), "tables"):
                    parts.add(f"{archive.TABLES}{name}.jsonl", tables.dump(lasting[name]))
                # Last, so that a draft that is left behind is unlikely to hold them.
                parts.add(archive.SECRET_KEY, [_secret_key()])
                for number, pem in enumerate(keys.values(), 1):
                    parts.add(f"{archive.SIGNING_KEYS}{number}", [pem])
        except OSError as error:
            raise Refusal(f"Cannot write the backup {path}: {error.strerror}. Nothing was changed.") from None
    return manifest


def _check_outdated(path: Path, apps: Apps) -> None:
    if not apps.get_model("record.Entry")._base_manager.filter(digest=archive.head_of(path)).exists():
        raise Refusal(
            f"{path} exists, and is no backup of this site as it is now. Keep it, and give another name."
        )


def _secret_key() -> bytes:
    """A site that has lost it has lost only its logins."""
    with suppress(FileNotFoundError):
        return bytes(settings.HOME.secret_key.read_bytes())
    return b""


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
def _one_moment() -> Iterator[None]:
    """A snapshot, which holds up no writer."""
    if connection.in_atomic_block:
        yield
    elif connection.vendor == "sqlite":
        # Not atomic(), which here takes the writers' lock.
        connection.cursor().execute("BEGIN DEFERRED")
        try:
            yield
        finally:
            connection.cursor().execute("ROLLBACK")
    else:
        with transaction.atomic():
            connection.cursor().execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")
            yield
