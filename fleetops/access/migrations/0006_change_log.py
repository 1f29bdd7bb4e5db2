from typing import Any

from django.db import migrations, models


def drop_triggers(apps: Any, schema_editor: Any) -> None:
    """changes.py installs them after each migration, and they fail without their table."""
    with schema_editor.connection.cursor() as cursor:
        if schema_editor.connection.vendor == "postgresql":
            cursor.execute("DROP FUNCTION IF EXISTS access_change_log CASCADE")
            return
        cursor.execute("SELECT name FROM sqlite_master WHERE type = 'trigger' AND sql LIKE '%access_change%'")
        for (name,) in cursor.fetchall():
            cursor.execute(f"DROP TRIGGER {name}")


class Migration(migrations.Migration):
    dependencies = [
        ("access", "0005_key_throttle"),
    ]

    operations = [
        migrations.CreateModel(
            name="Change",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("key", "Key"),
                            ("user", "User"),
                            ("group", "Group"),
                            ("everything", "Everything"),
                        ],
                        max_length=16,
                    ),
                ),
                ("subject", models.CharField(help_text="Its id.", max_length=32)),
                (
                    "transaction_id",
                    models.BigIntegerField(db_index=True, help_text="Only on PostgreSQL.", null=True),
                ),
            ],
        ),
        migrations.RunPython(migrations.RunPython.noop, drop_triggers),
    ]
