"""Finds and deletes the temporary files, with secrets, that a killed backup, restore or rotation left."""

import fcntl
import os
import re
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from django.conf import settings
from django.db import connection

from fleetops.storage import archive, staging
from serving.system.files import DRAFT_NAME

# Begins the name of the folder in which a restore keeps the record that it replaces.
REPLACED_PREFIX = ".replaced-"
# Version 0.1.0 named a temporary file `.NAME.` plus eight random characters. A user's file may match too.
OLD_DRAFT_NAME = re.compile(r"\.(.+)\.(?!fleetops\Z)[a-z0-9_]{8}")
ZIP_HEADER_BYTES = 30


def clear(*extra_folders: Path) -> None:
    """Deletes abandoned temporary files in the home and in the given folders."""
    for path in find(*extra_folders):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def find(*extra_folders: Path) -> list[Path]:
    home = settings.HOME
    folders = {home.path, home.run, home.backups, *extra_folders}
    found = [path for folder in folders for path in _hidden_in(folder) if _is_abandoned_draft(path)]
    from_restore = [path for path in _hidden_in(home.path) if path.name.startswith(REPLACED_PREFIX)]
    if connection.vendor == "sqlite":
        from_restore += filter(os.path.exists, staging.draft_files())
    return sorted(found if from_restore and _is_locked(_restore_lock()) else found + from_restore)


def hidden_backups_in(folder: Path) -> list[Path]:
    """Complete backups that are named like 0.1.0's temporary files. They may be wanted, so they stay."""
    return [
        path for path in _hidden_in(folder) if OLD_DRAFT_NAME.fullmatch(path.name) and archive.head_of(path)
    ]


def describe_hidden_backup(path: Path) -> str:
    return f"{path} is a hidden backup, with a signing key. A killed `backup` may have left it."


@contextmanager
def restoring() -> Iterator[None]:
    """Cleans up after an earlier restore, and takes a lock that protects this one's files from `clear`."""
    clear()
    with _restore_lock().open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _restore_lock() -> Path:
    return Path(settings.HOME.run, "restore.lock")


def _hidden_in(folder: Path) -> list[Path]:
    """The hidden files that this user owns. A folder for backups may be shared with others."""
    found = []
    for path in folder.glob(".*") if os.access(folder, os.R_OK | os.X_OK) else ():
        with suppress(OSError):
            if not path.is_symlink() and path.stat().st_uid == os.geteuid():
                found.append(path)
    return found


def _is_abandoned_draft(path: Path) -> bool:
    if not path.is_file():
        return False
    if DRAFT_NAME.fullmatch(path.name):
        return not _is_locked(path)
    if not (old := OLD_DRAFT_NAME.fullmatch(path.name)):
        return False
    home = settings.HOME
    if path.with_name(old[1]) in (home.secret_key, home.next_signing_key, home.last_settings):
        return True
    return _is_partial_backup(path)


def _is_partial_backup(path: Path) -> bool:
    """Whether it is an unfinished, and so useless, backup by 0.1.0, which wrote the secret key first."""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(ZIP_HEADER_BYTES + len(archive.SECRET_KEY))
        starts_as_backup = start.startswith(b"PK") and start[ZIP_HEADER_BYTES:] == archive.SECRET_KEY.encode()
        return starts_as_backup and not zipfile.is_zipfile(file)
    return False


def _is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return False
