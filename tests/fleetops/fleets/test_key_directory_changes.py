"""A directory that follows changes misses none, and its work does not grow with the number of keys."""

import copy
import random
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.contrib.auth.models import Group
from django.core.management.sql import emit_post_migrate_signal, emit_pre_migrate_signal
from django.db import OperationalError, connection, connections, transaction
from django.db.backends.utils import CursorWrapper
from django.db.migrations import Migration
from django.utils import timezone

from fleetops.access import changes, grants, groups, keys, users
from fleetops.access.models import ApiKey, Change, Grant, KeyThrottle, Scope, User
from fleetops.access.permissions import permitted_fleets
from fleetops.errors import Refusal
from fleetops.fleets.key_directory import KeyDirectory
from fleetops.fleets.lifecycle import remove_fleet
from fleetops.fleets.metrics import retention
from fleetops.fleets.models import Fleet
from serving.router.auth import key_digest
from tests.support.records import add_keys

only_postgresql = pytest.mark.skipif(
    connection.vendor != "postgresql", reason="only postgresql has several writers at once, and TRUNCATE"
)


def refreshed(directory):
    return async_to_sync(directory.__call__)()


class Site:
    """Makes random changes, through the product's functions and behind their back."""

    def __init__(self, admin, make_fleet, seed, monkeypatch):
        self.admin, self.make_fleet, self.chance = admin, make_fleet, random.Random(seed)
        self.now, self.names = timezone.now(), (f"n{number}" for number in range(10**6))
        monkeypatch.setattr(timezone, "now", lambda: self.now)
        for name in "abcd":
            users.add_user(name, None)
            groups.add_group(admin, name)
        for step in [self.create_key, self.create_key, self.grant, self.join] * 8:
            with suppress(Refusal):
                step()

    def any(self, rows):
        if not (found := list(rows)):
            raise Refusal("There is none.")
        return self.chance.choice(found)

    def user(self):
        return self.any(User.objects.filter(removed=False).exclude(id=self.admin.id).order_by("id"))

    def group(self):
        return self.any(Group.objects.order_by("id"))

    def key(self):
        return self.any(ApiKey.objects.filter(revoked_at=None).order_by("label"))

    def fleet(self):
        return self.any(Fleet.objects.live().order_by("name"))

    def fleet_or_all(self):
        return self.chance.choice(["", self.fleet().id])

    def period(self):
        return timedelta(minutes=self.chance.randint(1, 9))

    def expiry(self):
        return self.chance.choice([None, self.now + self.period()])

    def wait(self):
        self.now += timedelta(minutes=1)

    def create_key(self):
        scopes = self.chance.choice([[Scope.INFER]] * 4 + [[Scope.METRICS]])
        terms = {"label": next(self.names), "expires_at": self.expiry()}
        keys.create_key(self.admin, self.user(), scopes, self.fleet_or_all(), **terms)

    def grant(self):
        grantee, scope = (
            self.chance.choice([self.user, self.group])(),
            self.any([Scope.INFER] * 4 + ["reply"]),
        )
        grants.grant(self.admin, grantee, scope, self.fleet_or_all(), self.expiry())

    def join(self):
        groups.set_membership(self.admin, self.group(), self.user(), member=True)

    def throttle(self):
        keys.throttle_key(self.admin, self.key().id, self.fleet().id, self.period(), self.any([None, 7]))

    def change(self):
        admin, members = self.admin, User.groups.through.objects.order_by("id")
        every_grant, throttles = Grant.objects.order_by("id"), KeyThrottle.objects.order_by("id")
        ways = [
            *[self.create_key, self.grant, self.join, self.throttle] * 4,
            *[lambda: users.add_user(next(self.names), None), self.wait] * 2,
            *[lambda: groups.add_group(admin, next(self.names))] * 2,
            lambda: self.make_fleet(next(self.names)),
            lambda: keys.revoke_key(admin, self.key().id),
            lambda: keys.limit_key(admin, self.key().id, {self.any(ApiKey.LIMITS): self.any([None, 3])}),
            lambda: keys.resume_key(admin, (each := self.any(throttles)).key_id, each.fleet_id),
            lambda: grants.delete_grant(admin, self.any(every_grant)),
            lambda: groups.set_membership(admin, (each := self.any(members)).group, each.user, member=False),
            lambda: groups.remove_group(admin, self.group()),
            lambda: users.change_user(admin, user := self.user(), admin=not user.is_superuser),
            lambda: self.any([users.disable_user, users.enable_user, users.remove_user])(admin, self.user()),
            lambda: remove_fleet(admin, self.any(Fleet.objects.live().order_by("name")[1:]), "Unused."),
            lambda: User.objects.filter(id=(user := self.user()).id).update(is_active=not user.is_active),
            lambda: ApiKey.objects.filter(id=self.key().id).update(user=self.user(), digest=next(self.names)),
            lambda: self.any(every_grant).delete(),
            lambda: self.key().delete(),
            retention.expire,
        ]
        with suppress(Refusal), transaction.atomic():
            self.any(ways)()


def allowed_by_the_database():
    """The fleets of each valid key, by the check that pages and commands use."""
    valid = filter(None, map(keys.active_key, ApiKey.objects.values_list("digest", flat=True)))
    scopes, names = (
        {key.digest: permitted_fleets(key, Scope.INFER) for key in valid},
        Fleet.objects.live().names(),
    )
    return {digest: {names[id_] for id_ in names if id_ in scope} for digest, scope in scopes.items()}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_after_any_changes_it_equals_a_directory_loaded_afresh(admin, fleet, make_fleet, seed, monkeypatch):
    site, often, seldom = Site(admin, make_fleet, seed, monkeypatch), KeyDirectory(), KeyDirectory()
    monkeypatch.setattr(changes, "MAX_LENGTH", 60)
    most_allowed = 0
    for step in range(70):
        for _ in range(3):
            site.change()
        fresh = dict(refreshed(KeyDirectory()))
        assert dict(refreshed(often)) == fresh
        if step % 10 == 9:
            assert dict(refreshed(seldom)) == fresh
            assert {digest: set(each.routes) for digest, each in fresh.items()} == allowed_by_the_database()
        most_allowed = max(most_allowed, sum(bool(each.routes) for each in fresh.values()))
    assert most_allowed > 3


@pytest.fixture
def rows_read(monkeypatch):
    """The number of rows of each fetch from the database."""
    counts = []
    for name in ("fetchall", "fetchmany"):

        def fetch(cursor, *size, name=name):
            counts.append(len(rows := getattr(cursor.cursor, name)(*size)))
            return rows

        monkeypatch.setattr(CursorWrapper, name, fetch, raising=False)
    return counts


def test_no_change_makes_it_read_the_other_keys(admin, fleet, make_fleet, rows_read):
    crew, directory = groups.add_group(admin, "crew"), KeyDirectory()
    key, *others = add_keys(200)
    crew.user_set.set(User.objects.all())
    refreshed(directory)
    assert sum(rows_read) > 600
    for change in (
        lambda: None,
        lambda: keys.record_use([each.id for each in others]),
        lambda: User.objects.update(last_login=timezone.now()),
        lambda: keys.create_key(admin, admin, [Scope.INFER]),
        lambda: grants.grant(admin, crew, Scope.INFER),
        lambda: keys.limit_key(admin, key.id, {"max_concurrent": 1}),
        lambda: keys.throttle_key(admin, key.id, fleet.id, timedelta(hours=1)),
        lambda: make_fleet("other"),
        lambda: remove_fleet(admin, fleet, "Unused."),
        lambda: users.disable_user(admin, key.user),
    ):
        change()
        # The rows of an open transaction are read again at each refresh, and the test is one transaction.
        logged = Change.objects.count() if connection.vendor == "postgresql" else 0
        rows_read.clear()
        refreshed(directory)
        assert sum(rows_read) - logged < 20
    assert [list(each.routes) for each in directory.values()] == [["other"]] * 200


def test_keys_work_and_expire_while_the_database_is_down(admin, fleet, committing, monkeypatch):
    def unreachable(*_, **__):
        raise OperationalError

    directory, end = KeyDirectory(), timezone.now() + timedelta(hours=1)
    lasting, expiring = (keys.create_key(admin, admin, [Scope.INFER], expires_at=at) for at in (None, end))
    refreshed(directory)
    keys.revoke_key(admin, lasting)
    with monkeypatch.context() as patch:
        # It fails after it has read the log.
        patch.setattr(ApiKey.objects, "filter", unreachable)
        with pytest.raises(OperationalError):
            refreshed(directory)
    assert set(directory) == {key_digest(lasting), key_digest(expiring)}
    monkeypatch.setattr(timezone, "now", lambda: end)
    assert set(directory) == {key_digest(lasting)}
    assert not refreshed(directory)


def test_a_database_that_goes_back_in_time_is_read_afresh(admin, fleet):
    directory = KeyDirectory()
    with transaction.atomic():
        lost = keys.create_key(admin, admin, [Scope.INFER])
        assert set(refreshed(directory)) == {key_digest(lost)}
        transaction.set_rollback(True)
    new = [keys.create_key(admin, admin, [Scope.INFER]) for _ in range(2)]
    assert set(refreshed(directory)) == set(map(key_digest, new))


def test_a_change_that_was_trimmed_from_the_log_is_not_missed(admin, fleet, monkeypatch):
    directory, (key, _) = KeyDirectory(), add_keys(2)
    refreshed(directory)
    keys.revoke_key(admin, key.id)
    monkeypatch.setattr(changes, "MAX_LENGTH", 2)
    retention.expire()
    assert Change.objects.count() == 1
    assert len(refreshed(directory)) == 1


@pytest.mark.slow
def test_a_migration_can_rebuild_the_log_and_drop_a_watched_column(admin, fleet, committing):
    directory, (key,) = KeyDirectory(), add_keys(1)
    field, column = Change._meta.get_field("subject"), KeyThrottle._meta.fields[-1]
    (wider := copy.copy(field)).max_length = 64
    emit_pre_migrate_signal(0, False, connection.alias, plan=[(Migration("later", "access"), False)])
    with connection.schema_editor() as editor:
        editor.alter_field(Change, field, wider)
        editor.alter_field(Change, wider, field)
        editor.remove_field(KeyThrottle, column)
        editor.add_field(KeyThrottle, column)
    emit_post_migrate_signal(0, False, connection.alias)
    assert len(refreshed(directory)) == 1
    keys.revoke_key(admin, key.id)
    assert not refreshed(directory)


@only_postgresql
@pytest.mark.parametrize("was_running", [True, False])
def test_a_revocation_that_commits_after_later_changes_is_not_missed(admin, fleet, committing, was_running):
    directory, (slow, quick) = KeyDirectory(), add_keys(2)
    if was_running:
        refreshed(directory)
    with closing(connections.create_connection("default")) as other, other.cursor() as cursor:
        cursor.execute("BEGIN")
        cursor.execute("UPDATE access_apikey SET revoked_at = now() WHERE id = %s", [slow.id])
        keys.revoke_key(admin, quick.id)
        for _ in range(3):
            assert set(refreshed(directory)) == {slow.digest}
        cursor.execute("COMMIT")
    assert not refreshed(directory)


@only_postgresql
def test_an_emptied_table_is_noticed(admin, fleet, committing):
    directory, (key,) = KeyDirectory(), add_keys(1)
    assert refreshed(directory)[key.digest].may_infer
    connection.cursor().execute("TRUNCATE access_grant")
    assert not refreshed(directory)[key.digest].may_infer
