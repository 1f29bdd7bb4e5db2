"""A database error is blamed on its real cause."""

import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest
from dj_database_url import parse
from django.db import Error, OperationalError
from django.db.utils import ConnectionHandler

from fleetops.storage import database_errors, schema
from tests.support.released import RELEASES

pytestmark = pytest.mark.any_database


def run_all(connection, statements, rollback):
    try:
        for each in statements:
            connection.cursor().execute(each)
    finally:
        if rollback:
            connection.cursor().execute(rollback)


@pytest.fixture
def said(django_db_blocker, monkeypatch):
    """What a user is told when these statements fail in that database."""

    def attempt(url, *statements, rollback=None, **options):
        connection = ConnectionHandler({"default": parse(url) | {"OPTIONS": options}})["default"]
        for module in (database_errors, schema):
            monkeypatch.setattr(module, "connection", connection)
        with django_db_blocker.unblock(), closing(connection), pytest.raises(Error) as caught:
            run_all(connection, statements or ["SELECT * FROM t"], rollback)
        return str(database_errors.as_refusal(caught.value))

    return attempt


@contextmanager
def small_disk(folder):
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m,nr_inodes=99", "tmpfs", folder]).returncode:
        pytest.skip("This user may not mount a small disk.")
    try:
        yield
    finally:
        subprocess.run(["umount", folder], check=True)


@pytest.mark.slow
def test_a_disk_that_is_full_out_of_files_or_read_only(site):
    with small_disk(site.home):
        shutil.copytree(RELEASES[0] / "home", site.home, dirs_exist_ok=True)
        with pytest.raises(OSError, match="No space"):
            (site.home / "filler").write_bytes(bytes(4 * 2**20))
        full = site.attempt("prepare").stderr
        assert (f"The disk of {site.home} is full" in full, "DATABASE_URL" in full) == (True, False)
        assert f"The disk of {site.home} is full" in site.attempt("doctor").stdout
        for path in (site.home / "filler", *site.home.glob("*.sqlite3-*")):
            path.unlink()
        with pytest.raises(OSError, match="No space"):
            [(site.home / str(number)).touch() for number in range(99)]
        assert "no room for more files" in site.attempt("status").stderr
        subprocess.run(["mount", "-o", "remount,ro", site.home], check=True)
        assert "is read-only" in site.attempt("status").stderr


def test_sqlite(said, tmp_path):
    url = f"sqlite:///{(file := tmp_path / 'site')}"
    grow = "INSERT INTO t VALUES (zeroblob(1000000))"
    assert "is full" in said(url, "CREATE TABLE t (a UNIQUE)", "PRAGMA max_page_count = 5", grow)
    assert "is full" in said(url, "PRAGMA max_page_count = 5", grow, rollback="ROLLBACK TO lost")
    with closing(sqlite3.connect(file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert "held a lock" in said(url, timeout=0)
    assert "refused a change" in said(url, "INSERT INTO t VALUES (1), (1)")
    assert "cause is not known" in said(url, "SELECT * FROM missing")
    file.write_text("Not a database. " * 100)
    assert "Restore a backup" in said(url)
    assert "Check FLEETOPS_HOME and DATABASE_URL" in said(f"sqlite:///{tmp_path}/missing/site")


@pytest.mark.slow
def test_postgresql(said, postgresql):
    url = postgresql.url
    assert "refused the login" in said(url.replace(urlsplit(url).password, "wrong"))
    assert "Create that database" in said(url + "2")
    assert "is read-only" in said(url, "SET default_transaction_read_only = on", "CREATE TABLE t ()")
    assert "statement_timeout" in said(url, "SET statement_timeout = 1", "SELECT pg_sleep(60)")
    assert "lacks a privilege" in said(url, "SET ROLE pg_monitor", "SELECT * FROM pg_authid")
    full = said(url, "DO $$ BEGIN RAISE disk_full; END $$")
    assert ("server's disk is full" in full, "DATABASE_URL" in full) == (True, False)
    assert "refused the connection" in said(url, options="-c work_mem=wrong")
    # What a new connection is told when the server's disk is full.
    at_login = OperationalError("connection failed: FATAL:  could not write init file")
    assert "whether its disk is full" in database_errors.remedy_for(at_login)
    postgresql.crash()
    assert "cannot be reached" in said(url)
