from typing import Any

import django.db.models.deletion
import msgspec
from django.db import migrations, models

from fleetops.fleets.migrations._operations import AddColumn

BATCH = 500
BY_KEY = "Each API key's usage, in MessagePack."


def pack_usage(apps: Any, schema_editor: Any) -> None:
    connection, last = schema_editor.connection, 0
    used = apps.get_model("fleets", "Sample").objects.exclude(by_key={}).order_by("id")
    with connection.cursor() as cursor:
        while rows := list(used.filter(id__gt=last).values_list("id", "by_key")[:BATCH]):
            packed = [(msgspec.msgpack.encode(by_key), id_) for id_, by_key in rows]
            # The JSON is emptied at once, so that the table does not grow.
            cursor.executemany("UPDATE fleets_sample SET packed = %s, by_key = '{}' WHERE id = %s", packed)
            last = rows[-1][0]
    if connection.vendor == "postgresql":
        # It refuses to alter a table that has constraint checks pending.
        connection.check_constraints()


class Migration(migrations.Migration):
    dependencies = [("fleets", "0017_learned_capacity")]

    operations = [
        AddColumn("sample", "packed", models.BinaryField(default=b"\x80", help_text=BY_KEY)),
        migrations.RunPython(pack_usage, migrations.RunPython.noop),
        migrations.RemoveField("sample", "by_key"),
        migrations.RenameField("sample", "packed", "by_key"),
        migrations.CreateModel(
            name="PendingUsage",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("step_s", models.PositiveIntegerField()),
                ("start", models.BigIntegerField(help_text="Unix time.")),
                ("by_key", models.BinaryField(help_text=BY_KEY)),
                (
                    "fleet",
                    models.ForeignKey(
                        db_index=False,
                        help_text="Null if unrouted.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleets.fleet",
                    ),
                ),
            ],
        ),
    ]
