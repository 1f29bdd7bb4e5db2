"""Checks that a restore may overwrite what is there, and keeps a copy of it."""

import shutil
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from django.conf import settings
from django.db import DatabaseError, OperationalError, connection
from django.utils import timezone
from redis import RedisError

from fleetops.errors import Refusal
from fleetops.record import files, log, site_key
from fleetops.record import format as fmt
from fleetops.record.models import Entry, Signer
from fleetops.storage import backup, schema, temp_files
from serving.protocol import redis_keys
from serving.protocol.redis_clients import connect
from serving.protocol.routing_table import live_routers
from serving.system.files import replacing

# Redis lists a process for up to five seconds after it has stopped.
HEARTBEAT_EXPIRY_S = 6
REMEDY = "Nothing was changed. Add --replace to overwrite it, or use another FLEETOPS_HOME or DATABASE_URL."


@dataclass
class ReplacedSite:
    copies: list[Path] = field(default_factory=list)
    # A folder with its record, including withheld bodies. None if the record cannot be read.
    record: Path | None = None


@contextmanager
def checked_overwrite(log_id: str, keys: Mapping[str, bytes], *, replace: bool) -> Iterator[ReplacedSite]:
    replaced, has_site = ReplacedSite(), _check_allowed(log_id, replace)
    _check_stopped()
    with TemporaryDirectory(dir=settings.HOME.path, prefix=temp_files.REPLACED_PREFIX) as folder:
        if has_site:
            replaced.copies = _back_up_site(keys)
            with suppress(DatabaseError, Entry.DoesNotExist):
                replaced.record = _write_record(Path(folder))
        try:
            yield replaced
        except Refusal:
            for copy in replaced.copies:
                copy.unlink()
            raise


def back_up_unknown_key(*, replace: bool) -> None:
    """Keeps a copy of the home's signing key if its fingerprint is not in the restored record."""
    path, known = settings.HOME.signing_key, set(Signer.objects.values_list("fingerprint", flat=True))
    if path.exists() and site_key.by_fingerprint([path.read_bytes()]).keys() - known:
        if not replace:
            raise Refusal(f"{path} is another site's key, or is newer than this backup. {REMEDY}")
        _copy_privately(path, Path(f"{path}.{_backup_name()}"))


def check_abandoned_sqlite(last: Entry) -> list[str]:
    """On a move to PostgreSQL, warns of the old SQLite file, or refuses if that has newer entries."""
    left = settings.HOME.database
    if connection.vendor == "sqlite" or not left.exists():
        return []
    with suppress(sqlite3.Error), closing(sqlite3.connect(left)) as database:
        if database.execute("SELECT 1 FROM record_entry WHERE seq > ?", [last.seq]).fetchone():
            raise Refusal(
                f"{left} has entries that this backup lacks. Nothing was changed. "
                "Make a new backup: DATABASE_URL= fleetops backup FILE"
            )
    return [f"{left} is no longer used, and keeps whatever is redacted later. Delete it."]


def _check_allowed(log_id: str, replace: bool) -> bool:
    """Refuses a forbidden overwrite, and returns whether there is a site to overwrite."""
    if schema.is_missing():
        return False
    where = schema.describe_database()
    try:
        tables = set(connection.introspection.table_names())
        if Entry._meta.db_table not in tables or not Entry.objects.exists():
            schema.require_no_foreign_tables(tables)
            return False
        if log.log_id() != log_id:
            raise Refusal(
                f"The backup is of a different site from the one in {where}. Nothing was changed. "
                "Restore it into another FLEETOPS_HOME, and an empty database."
            )
        found = f"There is a site in {where} already."
    except DatabaseError as error:
        if connection.vendor != "sqlite" or isinstance(error, OperationalError):
            raise
        found = f"{where} is damaged, or is not a database."
    if not replace:
        raise Refusal(f"{found} {REMEDY}")
    return True


def _back_up_site(keys: Mapping[str, bytes]) -> list[Path]:
    try:
        backup.write(path := backup.path_in_home(_backup_name()), keys)
    except (DatabaseError, schema.SchemaTooNew, site_key.SiteKeyError):
        if connection.vendor != "sqlite":
            raise
        connection.close()
        name, suffix = schema.describe_database(), _backup_name()
        parts = [ending for ending in ("", "-wal") if Path(name + ending).exists()]
        return [_copy_privately(Path(name + ending), Path(f"{name}.{suffix}{ending}")) for ending in parts]
    return [path]


def _copy_privately(source: Path, target: Path) -> Path:
    with source.open("rb") as original, replacing(target) as copy:
        shutil.copyfileobj(original, copy)
    return target


def _write_record(folder: Path) -> Path:
    fetch, endings = files.stored_files(), (fmt.ENVELOPE, fmt.SIGNATURE, fmt.BODY, fmt.AUTHOR_SIGNATURE)
    names = (fmt.file_name(seq, ending) for seq in range(1, log.head().seq + 1) for ending in endings)
    for name in (*names, fmt.HEAD, fmt.SIGNERS):
        if content := fetch(name):
            (folder / name).write_bytes(content)
    return folder


def _check_stopped() -> None:
    give_up_at = time.monotonic() + HEARTBEAT_EXPIRY_S
    with suppress(RedisError, ValueError):
        while (redis := connect(settings.REDIS_URL)).exists(redis_keys.BEAT_LEASE) or live_routers(redis):
            if time.monotonic() > give_up_at:
                raise Refusal("A site is running on this Redis. Stop `web` and `control` on every host.")
            time.sleep(0.2)


def _backup_name() -> str:
    return f"before-restore-{timezone.now():%Y%m%dT%H%M%S.%f}"
