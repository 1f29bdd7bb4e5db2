"""Explains a database error to the user: its cause and its remedy."""

import os
import re
import shutil
from pathlib import Path

from django.db import DataError, Error, IntegrityError, OperationalError, connection

from fleetops.errors import Refusal
from fleetops.storage.schema import describe_database
from fleetops.terminal import command_line

# SQLite reports a full disk as an I/O error if it cannot grow a side file. Less room than this is full.
FULL_BYTES = 2**20
RESTORE_REMEDY = (
    "Restore a backup, and catch up from an export: fleetops restore FILE --replace --catch-up DIR"
)
DAMAGED = f"The file is damaged, or is not a database. {RESTORE_REMEDY}"
BUSY = "Another process held a lock for too long. Try again, or end that process."
SERVER_FULL = "The PostgreSQL server's disk is full. Free some space there, or enlarge it."
STARTING = "The server is starting, stopping or recovering. Try again when it is up."
NO_CONNECTIONS = "The server has no free connection. Close some, or raise max_connections."
# By SQLSTATE, or by its class: https://www.postgresql.org/docs/current/errcodes-appendix.html
BY_SQLSTATE = {
    "25006": "The server is read-only. Point DATABASE_URL at the primary, or make this one writable.",
    "25P03": "The server ended a transaction that this process left idle for too long. Try again.",
    "40": "The transaction conflicted with another. Try again.",
    "42501": "The role in DATABASE_URL lacks a privilege. Make it the owner of the database and its tables.",
    "53100": SERVER_FULL,
    "53200": "The PostgreSQL server is out of memory. Free some, or give it more.",
    "53300": NO_CONNECTIONS,
    "55P03": BUSY,
    "57014": "The server cancelled the query. Try again, or raise its statement_timeout.",
    "57": STARTING,
    "58": "The PostgreSQL server cannot read or write its files. Check its disk and its log.",
    "XX001": f"The database is damaged. {RESTORE_REMEDY}",
    "XX002": "An index is damaged. Run REINDEX DATABASE in psql.",
}
# libpq gives no SQLSTATE when a connection fails.
BY_MESSAGE = {
    "No space left on device": SERVER_FULL,
    "could not (write|extend|create) ": "The server cannot write its files. Check whether its disk is full.",
    "too many (clients|connections)|connection slots are reserved": NO_CONNECTIONS,
    "the database system is": STARTING,
    "authentication failed|no password supplied|pg_hba.conf|role .* does not exist": (
        "The server refused the login. Check the user and password in DATABASE_URL, and pg_hba.conf."
    ),
    "database .* does not exist": "Create that database, or correct its name in DATABASE_URL.",
    "closed the connection|connection is (closed|lost)|consuming input failed": (
        "The connection was lost. See the PostgreSQL server's log, and try again."
    ),
    "FATAL:": "The server refused the connection. See its log.",
    "connection (failed|timeout|is bad)|resolve host": (
        "The server cannot be reached. Start it, or correct its address in DATABASE_URL."
    ),
}


def as_refusal(error: Error) -> Refusal:
    remedy = remedy_for(error)
    if isinstance(error, IntegrityError | DataError):
        return Refusal(f"The database refused a change ({cause_of(error)}). {remedy}")
    return Refusal(f"The database cannot be used ({cause_of(error)}, in {describe_database()}). {remedy}")


def cause_of(error: Error) -> str:
    text = " ".join(str(_original(error)).split())
    return text.partition(" Is the server")[0].partition(" LINE 1")[0].partition(" HINT:")[0]


def remedy_for(error: Error) -> str:
    error = _original(error)
    if known := _sqlite_remedy(error) if connection.vendor == "sqlite" else _postgresql_remedy(error):
        return known
    return f"The cause is not known. If it happens again, run: {command_line('doctor')}"


def _original(error: Error) -> Error:
    """Finds the first error in a chain: the rollback after a failure often fails too, and hides it."""
    earlier = error.__context__
    while earlier:
        error = earlier if isinstance(earlier, OperationalError) else error
        earlier = earlier.__context__
    return error


def _sqlite_remedy(error: Error) -> str | None:
    file = Path(connection.settings_dict["NAME"])
    # Such as SQLITE_IOERR_SHMSIZE. An error that the driver itself raises has none.
    code = getattr(error.__cause__, "sqlite_errorname", "").removeprefix("SQLITE_").partition("_")[0]
    if code == "FULL":
        return _disk_full(file.parent)
    if code in ("IOERR", "CANTOPEN", "READONLY", "PERM"):
        return _file_remedy(file) or f"Check that the disk of {file.parent} works, and has room."
    return {"BUSY": BUSY, "LOCKED": BUSY, "CORRUPT": DAMAGED, "NOTADB": DAMAGED}.get(code)


def _file_remedy(file: Path) -> str | None:
    folder = file.parent
    try:
        disk = os.statvfs(folder)
    except OSError as error:
        return f"Cannot open {folder}: {error.strerror}. Check FLEETOPS_HOME and DATABASE_URL."
    if disk.f_flag & os.ST_RDONLY:
        return f"The disk of {folder} is read-only. Mount it read-write."
    parts = [folder, *(Path(f"{file}{ending}") for ending in ("", "-wal", "-shm"))]
    for path in filter(os.path.exists, parts):
        if not os.access(path, os.R_OK | os.W_OK):
            return f"This user may not write {path}. Run as its owner."
    if file.is_dir():
        return "That is a folder. Point DATABASE_URL at a file."
    if disk.f_files and disk.f_favail < len(parts):
        return f"The disk of {folder} has no room for more files. Delete some."
    return _disk_full(folder) if shutil.disk_usage(folder).free < FULL_BYTES else None


def _disk_full(folder: Path) -> str:
    return f"The disk of {folder} is full. Free some space, or enlarge it."


def _postgresql_remedy(error: Error) -> str | None:
    if state := getattr(error.__cause__, "sqlstate", None):
        return BY_SQLSTATE.get(state) or BY_SQLSTATE.get(state[:2])
    return next((remedy for pattern, remedy in BY_MESSAGE.items() if re.search(pattern, str(error))), None)
