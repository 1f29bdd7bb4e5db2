from django.db import migrations, models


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
    ]
