"""Gives a restore an empty database to fill, which replaces the site's only if the restore succeeds."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from django.db import connection, transaction

from fleetops.storage.schema import own_tables
from serving.system.files import sync_folder

SIDE_FILES = ("-wal", "-shm", "-journal")


def empty_database() -> AbstractContextManager[None]:
    return _temporary_file() if connection.vendor == "sqlite" else _dropped_in_a_transaction()


def draft_files() -> list[Path]:
    """The temporary SQLite database that a restore fills, followed by its side files."""
    site = Path(connection.settings_dict["NAME"]).resolve()
    return [site.with_name(f".{site.name}.restoring{ending}") for ending in ("", *SIDE_FILES)]


@contextmanager
def _temporary_file() -> Iterator[None]:
    name = connection.settings_dict["NAME"]
    site, draft = Path(name).resolve(), draft_files()[0]
    connection.close()
    try:
        _remove(draft, "", *SIDE_FILES)
        draft.touch(mode=0o600)
        connection.settings_dict["NAME"] = draft
        yield
        connection.cursor().execute("PRAGMA wal_checkpoint(TRUNCATE)")
        connection.close()
        _remove(site, *SIDE_FILES)
        draft.replace(site)
        sync_folder(site.parent)
    finally:
        connection.close()
        connection.settings_dict["NAME"] = name
        _remove(draft, "", *SIDE_FILES)


def _remove(database: Path, *endings: str) -> None:
    for ending in endings:
        Path(f"{database}{ending}").unlink(missing_ok=True)


@contextmanager
def _dropped_in_a_transaction() -> Iterator[None]:
    present = set(connection.introspection.table_names())
    with transaction.atomic():
        for table in present & own_tables():
            connection.cursor().execute(f"DROP TABLE {connection.ops.quote_name(table)} CASCADE")
        yield
