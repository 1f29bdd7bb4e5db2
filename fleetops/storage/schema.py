"""Whether the database is this program's, an older one's or a newer one's."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from django.apps import apps
from django.apps.registry import Apps
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from fleetops.errors import Refusal
from fleetops.invocation import command_line

Migration = tuple[str, str]
# The apps whose tables must last. The others hold logins, lockouts and Django's own lists.
LASTING_APPS = ("auth", "access", "record", "fleets", "sizing")


class TooNew(Refusal):
    def __init__(self, what: str, unknown: Iterable[Migration]) -> None:
        super().__init__(
            f"{what} is from a newer fleetops: it has the migration {'.'.join(min(unknown))}, which this one "
            "does not know. Nothing was changed. Upgrade fleetops, or restore a backup from before."
        )


@dataclass(frozen=True)
class Schema:
    applied: set[Migration]
    pending: set[Migration]

    @classmethod
    def of_database(cls) -> "Schema":
        applied, known = set(MigrationRecorder(connection).applied_migrations()), known_migrations()
        if unknown := _of_fleetops(applied) - known:
            raise TooNew("The database", unknown) if applied & _of_fleetops(known) else _anothers()
        return cls(applied & known, known - applied)

    @property
    def has_record(self) -> bool:
        return any(app == "record" for app, _ in self.applied)


def known_migrations() -> set[Migration]:
    return set(MigrationLoader(None).graph.nodes)


def own_tables() -> set[str]:
    return {
        "django_migrations",
        *(each._meta.db_table for each in apps.get_models(include_auto_created=True)),
    }


def check_none_of_anothers(tables: set[str]) -> None:
    """Of a database that holds no site. A restore replaces the whole of a file, and only its own tables."""
    if tables - own_tables() and (connection.vendor == "sqlite" or tables & own_tables()):
        raise _anothers()


def check_known(what: str, migrations: Iterable[Migration]) -> None:
    if unknown := _of_fleetops(migrations) - known_migrations():
        raise TooNew(what, unknown)


def require_current() -> None:
    schema = Schema.of_database()
    if schema.applied and schema.pending:
        raise Refusal(
            "The database is from an older fleetops. `up` backs it up and migrates it, and so does: "
            + command_line("prepare")
        )


def models_at(migrations: Iterable[Migration]) -> Apps:
    return MigrationLoader(None).project_state(sorted(set(migrations) & known_migrations())).apps


def migrate_to(migrations: Iterable[Migration]) -> None:
    """Forwards only. It works in a transaction, where PostgreSQL alters no table with checks pending."""

    def check(action: str, *_: object) -> None:
        if action == "apply_success" and connection.in_atomic_block:
            connection.check_constraints()

    executor = MigrationExecutor(connection, check)
    wanted = set(migrations) & set(executor.loader.graph.nodes) - set(executor.loader.applied_migrations)
    whole = executor.migration_plan(executor.loader.graph.leaf_nodes())
    plan = [step for step in whole if (step[0].app_label, step[0].name) in wanted]
    executor.migrate(sorted(wanted), plan)


def is_missing() -> bool:
    return connection.vendor == "sqlite" and not os.access(connection.settings_dict["NAME"], os.F_OK)


def describe_database() -> str:
    stated = connection.settings_dict
    if connection.vendor == "sqlite":
        return str(stated["NAME"])
    return f"the PostgreSQL database {stated['NAME']} on {stated['HOST'] or 'this host'}"


def _anothers() -> Refusal:
    return Refusal(
        f"Another program has tables in {describe_database()}. Give DATABASE_URL an empty database."
    )


def _of_fleetops(migrations: Iterable[Migration]) -> set[Migration]:
    """A library's own may be ahead, and does no harm. An app that is unknown here is a later fleetops's."""
    libraries = ("admin", "auth", "axes", "contenttypes", "sessions")
    return {each for each in migrations if each[0] not in libraries}
