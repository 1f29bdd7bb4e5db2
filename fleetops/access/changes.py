"""A log of which keys, users and groups have changed, so that a router reloads only those.

Triggers write it, so it also has the changes of bulk updates, of older versions and of plain SQL.
"""

import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from django.db import connection, transaction
from django.db.models import Model

from fleetops.access.models import ApiKey, Change, Grant, KeyThrottle, User

Kind = Change.Kind
TABLE = Change._meta.db_table
# A longer log is emptied. Each router then reloads everything, once for this many changes.
MAX_LENGTH = 20_000
# Beyond this many changes at once, reloading everything is about as quick.
MAX_AT_ONCE = 900
# These change often, and permit nothing.
IGNORED_COLUMNS = ("last_used_at", "last_login")
# A table, its column that names what has changed, and the kind of that.
WATCHED: list[tuple[type[Model], str, Change.Kind]] = [
    (ApiKey, "id", Kind.KEY),
    (KeyThrottle, "key_id", Kind.KEY),
    (User, "id", Kind.USER),
    (User.groups.through, "user_id", Kind.USER),
    (Grant, "user_id", Kind.USER),
    (Grant, "group_id", Kind.GROUP),
]
# It reads rows as JSON, since PostgreSQL refuses to alter a column that a trigger names.
POSTGRESQL_FUNCTION = f"""
CREATE OR REPLACE FUNCTION {TABLE}_log() RETURNS trigger LANGUAGE plpgsql AS $$
DECLARE
  ignored text[] := ARRAY{list(IGNORED_COLUMNS)};
  own bigint := pg_current_xact_id()::text::bigint;
BEGIN
  IF TG_OP = 'TRUNCATE' THEN
    INSERT INTO {TABLE} (kind, subject, transaction_id) VALUES ('{Kind.EVERYTHING}', '', own);
  ELSIF to_jsonb(OLD) - ignored IS DISTINCT FROM to_jsonb(NEW) - ignored THEN
    INSERT INTO {TABLE} (kind, subject, transaction_id)
    SELECT DISTINCT TG_ARGV[0], name, own
    FROM (VALUES (to_jsonb(OLD) ->> TG_ARGV[1]), (to_jsonb(NEW) ->> TG_ARGV[1])) AS changed (name)
    WHERE name IS NOT NULL;
  END IF;
  RETURN NULL;
END $$"""


class Row(NamedTuple):
    id: int
    kind: str
    subject: str
    transaction_id: int | None


@dataclass(frozen=True)
class Position:
    """How far a reader has got. The default is that of one who has read nothing."""

    # The rows that the next read finds again.
    seen: frozenset[Row] = frozenset()
    last: Row | None = None
    # PostgreSQL's transactions commit out of order. Those before this one had all ended.
    oldest_open: int | None = None


def read(after: Position) -> tuple[dict[str, set[str]] | None, Position]:
    """Returns the ids that have changed, by kind, or None if anything may have. Load them afterwards."""
    with connection.cursor() as cursor:
        oldest_open = None
        if connection.vendor == "postgresql":
            cursor.execute("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint")
            (oldest_open,) = cursor.fetchone()
        query = f"SELECT {', '.join(Row._fields)} FROM {TABLE} WHERE transaction_id >= %s OR id >= "
        if after.last:
            cursor.execute(query + "%s", [after.oldest_open, after.last.id])
        else:
            cursor.execute(query + f"(SELECT max(id) FROM {TABLE})", [oldest_open])
        rows = frozenset(map(Row._make, cursor.fetchall()))
    position, new = Position(rows, max(rows, default=None), oldest_open), rows - after.seen
    # The last row is gone if the log was emptied, or the database was restored.
    if after.last not in rows or len(new) > MAX_AT_ONCE:
        return None, position
    changed = defaultdict[str, set[str]](set)
    for row in new:
        changed[row.kind].add(row.subject)
    return None if Kind.EVERYTHING in changed else changed, position


def trim() -> None:
    if Change.objects.count() > MAX_LENGTH:
        _start_anew()


def uninstall(plan: Sequence[object], **signal: Any) -> None:
    """Runs before `migrate`, because SQLite refuses to drop a table or a column that a trigger names."""
    if plan and connection.vendor == "sqlite":
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT name FROM sqlite_master WHERE type = 'trigger' AND instr(sql, %s)", [TABLE]
            )
            for (name,) in cursor.fetchall():
                cursor.execute(f"DROP TRIGGER {name}")


def install(**signal: Any) -> None:
    """Runs after every `migrate`, because SQLite alters a table by recreating it without its triggers."""
    if TABLE not in connection.introspection.table_names():
        return
    with connection.cursor() as cursor:
        for statement in _postgresql_triggers() if connection.vendor == "postgresql" else _sqlite_triggers():
            cursor.execute(statement)
    # Whatever changed while a trigger was missing is not in the log.
    _start_anew()


@transaction.atomic
def _start_anew() -> None:
    Change.objects.all().delete()
    # A random subject, so that no reader takes it for a row of the database that this one replaces.
    Change.objects.create(kind=Kind.EVERYTHING, subject=secrets.token_hex(8))


def _postgresql_triggers() -> Iterator[str]:
    yield POSTGRESQL_FUNCTION
    for model, column, kind in WATCHED:
        table = model._meta.db_table
        yield f"""CREATE OR REPLACE TRIGGER log_{column} AFTER INSERT OR UPDATE OR DELETE ON {table}
            FOR EACH ROW EXECUTE FUNCTION {TABLE}_log('{kind}', '{column}')"""
        yield f"""CREATE OR REPLACE TRIGGER log_truncate AFTER TRUNCATE ON {table}
            EXECUTE FUNCTION {TABLE}_log()"""


def _sqlite_triggers() -> Iterator[str]:
    for model, column, kind in WATCHED:
        table = model._meta.db_table
        columns = [f'"{each.column}"' for each in model._meta.fields if each.column not in IGNORED_COLUMNS]
        events = {"INSERT": ["NEW"], "DELETE": ["OLD"], f"UPDATE OF {', '.join(columns)}": ["OLD", "NEW"]}
        for event, rows in events.items():
            name = f"{table}_log_{column}_{event.split()[0].lower()}"
            changed = " UNION ".join(f"SELECT {row}.{column} AS name" for row in rows)
            yield f"DROP TRIGGER IF EXISTS {name}"
            yield f"""CREATE TRIGGER IF NOT EXISTS {name} AFTER {event} ON {table} BEGIN
                INSERT INTO {TABLE} (kind, subject)
                SELECT '{kind}', name FROM ({changed}) WHERE name IS NOT NULL;
            END"""
