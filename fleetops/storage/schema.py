"""Compares the database's migrations with this version's, and migrates it to a given set."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from django.apps import apps
from django.apps.registry import Apps
from django.db import connection
from django.db.migrations import CreateModel
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.recorder import MigrationRecorder

from fleetops.errors import Refusal
from fleetops.terminal import command_line

Migration = tuple[str, str]
# A library's migrations may be newer than the installed library's, which does no harm.
LIBRARY_APPS = ("admin", "auth", "axes", "contenttypes", "sessions")


class SchemaTooNew(Refusal):
    def __init__(self, what: str, unknown: Iterable[Migration]) -> None:
        super().__init__(
            f"{what} is from a newer fleetops: it has the migration {'.'.join(min(unknown))}, which this one "
            "does not know. Nothing was changed. Upgrade fleetops, or restore an older backup."
        )


@dataclass(frozen=True)
class Schema:
    applied: set[Migration]
    pending: set[Migration]

    @classmethod
    def of_database(cls) -> "Schema":
        applied, known = set(MigrationRecorder(connection).applied_migrations()), known_migrations()
        if unknown := _of_fleetops(applied) - known:
            raise (
                SchemaTooNew("The database", unknown)
                if applied & _of_fleetops(known)
                else _foreign_database()
            )
        return cls(applied & known, known - applied)

    @property
    def has_record(self) -> bool:
        return any(app == "record" for app, _ in self.applied)


def known_migrations() -> set[Migration]:
    return set(MigrationLoader(None).graph.nodes)


def own_tables() -> set[str]:
    """Includes the tables that a migration has renamed or dropped, since an older database still has them."""
    models = apps.get_models(include_auto_created=True)
    created = (
        f"{app}_{operation.name_lower}"
        for (app, _), migration in MigrationLoader(None).disk_migrations.items()
        for operation in migration.operations
        if isinstance(operation, CreateModel) and app not in LIBRARY_APPS
    )
    return {"django_migrations", *(model._meta.db_table for model in models), *created}


def require_no_foreign_tables(tables: set[str]) -> None:
    """Protects another program's data. A restore replaces a whole SQLite file, or fleetops' own tables."""
    if tables - own_tables() and (connection.vendor == "sqlite" or tables & own_tables()):
        raise _foreign_database()


def require_known(what: str, migrations: Iterable[Migration]) -> None:
    if unknown := _of_fleetops(migrations) - known_migrations():
        raise SchemaTooNew(what, unknown)


def require_current() -> None:
    schema = Schema.of_database()
    if schema.applied and schema.pending:
        raise Refusal(
            "The database is from an older fleetops. To back it up and migrate it, start `up` or run: "
            + command_line("prepare")
        )


def models_at(migrations: Iterable[Migration]) -> Apps:
    return MigrationLoader(None).project_state(sorted(set(migrations) & known_migrations())).apps


def migrate_to(migrations: Iterable[Migration]) -> None:
    """Applies the given migrations, forwards only."""

    def on_progress(action: str, *_: object) -> None:
        # In a transaction, PostgreSQL refuses to alter a table that has constraint checks pending.
        if action == "apply_success" and connection.in_atomic_block:
            connection.check_constraints()

    executor = MigrationExecutor(connection, on_progress)
    wanted = set(migrations) & set(executor.loader.graph.nodes) - set(executor.loader.applied_migrations)
    full_plan = executor.migration_plan(executor.loader.graph.leaf_nodes())
    plan = [step for step in full_plan if (step[0].app_label, step[0].name) in wanted]
    executor.migrate(sorted(wanted), plan)


def is_missing() -> bool:
    return connection.vendor == "sqlite" and not os.access(connection.settings_dict["NAME"], os.F_OK)


def describe_database() -> str:
    config = connection.settings_dict
    if connection.vendor == "sqlite":
        return str(config["NAME"])
    return f"the PostgreSQL database {config['NAME']} on {config['HOST'] or 'this host'}"


def _foreign_database() -> Refusal:
    return Refusal(f"Another program has tables in {describe_database()}. Use an empty database.")


def _of_fleetops(migrations: Iterable[Migration]) -> set[Migration]:
    """An unknown app is taken to be from a later fleetops."""
    return {each for each in migrations if each[0] not in LIBRARY_APPS}
