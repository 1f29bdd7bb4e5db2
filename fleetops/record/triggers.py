"""Database triggers that refuse to change or delete an envelope."""

from typing import Any

from django.db import connections

from fleetops.record.models import Entry

TABLE = Entry._meta.db_table
MESSAGE = "The record is append-only."
SQLITE_EVENTS = {
    "update": f"UPDATE ON {TABLE}",
    "delete": f"DELETE ON {TABLE}",
    # INSERT OR REPLACE deletes the row in its way without firing the trigger above.
    "replace": f"""INSERT ON {TABLE} WHEN EXISTS (SELECT 1 FROM {TABLE}
        WHERE seq = NEW.seq OR digest = NEW.digest OR body_digest = NEW.body_digest OR rowid = NEW.rowid)""",
}
STATEMENTS = {
    "sqlite": [
        f"CREATE TRIGGER IF NOT EXISTS {TABLE}_no_{name} BEFORE {event} "
        f"BEGIN SELECT RAISE(ABORT, '{MESSAGE}'); END"
        for name, event in SQLITE_EVENTS.items()
    ],
    "postgresql": [
        f"""CREATE OR REPLACE FUNCTION {TABLE}_refuse() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN RAISE integrity_constraint_violation USING MESSAGE = '{MESSAGE}'; END $$""",
        f"""CREATE OR REPLACE TRIGGER {TABLE}_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON {TABLE}
        FOR EACH STATEMENT EXECUTE FUNCTION {TABLE}_refuse()""",
    ],
}


def install(using: str, **signal: Any) -> None:
    """Runs after every `migrate`, because SQLite alters a table by recreating it without its triggers."""
    connection = connections[using]
    if TABLE in connection.introspection.table_names():
        with connection.cursor() as cursor:
            for statement in STATEMENTS[connection.vendor]:
                cursor.execute(statement)
