"""A table as lines of JSON, alike on every database: its columns' names, and then a list for each row."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any

import msgspec
from django.apps.registry import Apps
from django.core.management.color import no_style
from django.db import connection, models
from django.db.models.functions import Cast

from fleetops.storage.schema import LASTING_APPS

Model = type[models.Model]
BATCH = 500


def lasting(apps: Apps) -> dict[str, Model]:
    """By table. Django's permissions give nothing here, and their ids differ from database to database."""
    return {
        model._meta.db_table: model
        for model in apps.get_models(include_auto_created=True)
        if model._meta.app_label in LASTING_APPS and "permission" not in str(model._meta.model_name)
    }


def dump(model: Model) -> Iterator[bytes]:
    fields = model._meta.concrete_fields
    yield msgspec.json.encode([field.column for field in fields]) + b"\n"
    # JSON goes as text, which spares parsing it, and keeps its null apart from SQL's.
    columns = [
        Cast(each.attname, models.TextField()) if isinstance(each, models.JSONField) else each.attname
        for each in fields
    ]
    rows = model._base_manager.order_by("pk").values_list(*columns).iterator(BATCH)
    while batch := list(islice(rows, BATCH)):
        yield msgspec.json.Encoder().encode_lines(batch)


def load(model: Model, lines: Iterable[bytes]) -> None:
    """Not through the model, which would set its automatic times anew."""
    rows, quote = map(json.loads, lines), connection.ops.quote_name
    by_column = {field.column: field for field in model._meta.concrete_fields}
    columns = next(rows)
    readers = [_reader(by_column[name]) for name in columns]
    places = ", ".join(["%s"] * len(columns))
    insert = f"INSERT INTO {quote(model._meta.db_table)} ({', '.join(map(quote, columns))}) VALUES ({places})"
    with connection.cursor() as cursor:
        while batch := list(islice(rows, BATCH)):
            stored = [
                [None if value is None else read(value) for read, value in zip(readers, row, strict=True)]
                for row in batch
            ]
            cursor.executemany(insert, stored)
        for statement in connection.ops.sequence_reset_sql(no_style(), [model]):
            cursor.execute(statement)


def _reader(field: "models.Field[Any, Any]") -> Callable[[Any], Any]:
    if isinstance(field, models.BinaryField):
        return base64.b64decode
    if isinstance(field, models.DateTimeField):
        return lambda text: connection.ops.adapt_datetimefield_value(datetime.fromisoformat(text))
    if connection.vendor == "postgresql" and isinstance(field, models.JSONField):
        return _without_nul_in_json
    if connection.vendor == "postgresql" and isinstance(field, models.TextField):
        # SQLite holds a NUL, as from a replica's log, and PostgreSQL does not. Signed bytes are not text.
        return lambda text: text.replace("\0", "")
    return lambda value: value


def _without_nul_in_json(text: str) -> str:
    return "\\\\".join(part.replace("\\u0000", "") for part in text.split("\\\\"))
