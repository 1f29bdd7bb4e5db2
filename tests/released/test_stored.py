"""What a released version stored opens in this one, with nothing lost."""

import json
import shutil
import sqlite3
import zipfile
from collections import Counter
from contextlib import closing

import msgspec
import pytest
from django.conf import global_settings

from fleetops import settings as product_settings
from fleetops.fleets.metrics.key_usage import UsageByKey, unpack
from fleetops.fleets.models import Sample
from fleetops.record.models import Entry, Kind
from fleetops.record.verify import verify
from tests.support.records import verify_stored
from tests.support.released import RELEASES

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("release", RELEASES, ids=lambda each: each.name)]
# The tables whose rows are now in another.
MOVED_TO = {
    "sizing_check": "sizing_checkeddecision",
    "sizing_consultation": "sizing_advicerun",
    "sizing_hour": "fleets_traffic",
}


def rows_by_table(home):
    with closing(sqlite3.connect(f"file:{home}/fleetops.sqlite3?immutable=1", uri=True)) as database:
        tables = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        return {name: database.execute(f"SELECT count(*) FROM {name}").fetchone()[0] for name in tables}


def test_its_export_verifies_and_has_every_kind_of_entry(export):
    found = verify(str(export))
    kinds = {json.loads(each.read_bytes())["kind"] for each in export.glob("log/??????.json")}
    assert (found.signed_by_authors, found.without_body > 0) == (1, True)
    assert kinds <= set(Kind.values)
    assert len(kinds) >= 12


def test_its_home_opens_and_its_record_goes_on(release, export, site, tmp_path):
    shutil.copytree(release / "home", site.home)
    copy = shutil.copytree(export, tmp_path / "copy")
    (key := shutil.copy(release / "maria", tmp_path / "maria")).chmod(0o600)
    site.run("prepare")
    site.run("decide", "chat", "--fixed", "1", "--why", "Years later.", "--key", key)
    site.run("export", copy, "--repair")
    assert verify(str(copy), since=(export / "log/HEAD").read_text()).signed_by_authors == 2
    before = Counter()
    for table, rows in rows_by_table(release / "home").items():
        before[MOVED_TO.get(table, table)] += rows
    assert before - Counter(rows_by_table(site.home)) == {}


def test_its_usage_by_key_is_kept(release, restored):
    with closing(sqlite3.connect(f"file:{release}/home/fleetops.sqlite3?immutable=1", uri=True)) as database:
        rows = database.execute("SELECT id, by_key FROM fleets_sample")
        before = {id_: msgspec.json.decode(by_key, type=UsageByKey) for id_, by_key in rows}
    after = {each.id: unpack(each.by_key) for each in Sample.objects.all()}
    assert any(after.values())
    assert after.items() <= before.items()


def test_its_backup_restores_and_catches_up_and_its_credentials_work(
    release, export, restored, client, tmp_path, settings
):
    settings.PASSWORD_HASHERS = getattr(
        product_settings, "PASSWORD_HASHERS", global_settings.PASSWORD_HASHERS
    )
    head, digest = (export / "log/HEAD").read_text().split()
    assert Entry.objects.filter(body__kind=Kind.RESTORE).latest("seq").content["caught_up_to"] == int(head)
    assert verify_stored(tmp_path).entries > int(head)
    assert verify(str(tmp_path / "export"), since=digest).since == int(head)
    credentials = json.loads((release / "credentials.json").read_text())
    assert (
        client.get("/metrics", headers={"Authorization": f"Bearer {credentials['key']}"}).status_code == 200
    )
    assert client.post("/login/", credentials).status_code == 302


def test_an_older_database_is_backed_up_before_it_is_migrated(release, site):
    shutil.copytree(release / "home", site.home)
    site.run("migrate", "access", "0003")
    refused = site.attempt("status")
    assert (refused.returncode, "prepare" in refused.stderr) == (1, True)
    site.run("prepare")
    [kept] = (site.home / "backups").iterdir()
    applied = json.loads(zipfile.ZipFile(kept).read("fleetops-backup.json"))["migrations"]
    assert max(name for app, name in applied if app == "access").startswith("0003")
    site.run("restore", kept, "--replace")
    site.run("export", copy := site.folder / "copy")
    assert verify(str(copy)).entries > 20
    assert "maria" in site.run("user", "list")


def test_its_backup_replaces_a_postgresql_database_that_is_not_yet_migrated(release, site, postgresql):
    database = {"DATABASE_URL": postgresql.url}
    assert site.attempt("restore", release / "site.fleetops", **database).returncode == 0
    # The last migration before tables were renamed and dropped.
    assert site.attempt("migrate", "sizing", "0005", **database).returncode == 0
    replaced = site.attempt("restore", release / "site.fleetops", "--replace", **database)
    assert replaced.returncode == 0, replaced.stderr
