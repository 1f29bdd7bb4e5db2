import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Entry",
            fields=[
                ("seq", models.PositiveBigIntegerField(primary_key=True, serialize=False)),
                ("time", models.DateTimeField()),
                ("envelope", models.BinaryField()),
                ("signature", models.BinaryField()),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("body_digest", models.CharField(max_length=64, unique=True)),
            ],
            options={
                "verbose_name_plural": "entries",
            },
        ),
        migrations.CreateModel(
            name="Body",
            fields=[
                (
                    "entry",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        serialize=False,
                        to="record.entry",
                    ),
                ),
                ("content", models.BinaryField()),
                ("author_signature", models.BinaryField()),
                (
                    "signer",
                    models.CharField(
                        blank=True, help_text="The fingerprint of the author's key.", max_length=64
                    ),
                ),
                ("public", models.BooleanField()),
                ("kind", models.CharField(max_length=32)),
                ("routine", models.BooleanField()),
                ("fleet_id", models.CharField(blank=True, max_length=32)),
                ("fleet_name", models.CharField(blank=True, max_length=64)),
                ("author", models.CharField(blank=True, max_length=64)),
                ("words", models.TextField(blank=True, help_text="What a search looks through.")),
                (
                    "redacted_by",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="record.entry",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Signer",
            fields=[
                ("fingerprint", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("principal", models.CharField(db_index=True, max_length=64)),
                ("public_key", models.TextField()),
                (
                    "added",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="record.entry"
                    ),
                ),
                (
                    "retired",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="record.entry",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Link",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "relation",
                    models.CharField(
                        choices=[
                            ("replaces", "Replaces"),
                            ("cites", "Cites"),
                            ("corrects", "Corrects"),
                            ("checks", "Checks"),
                            ("replies_to", "Replies To"),
                            ("redacts", "Redacts"),
                            ("releases", "Releases"),
                        ],
                        max_length=16,
                    ),
                ),
                (
                    "source",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="links", to="record.body"
                    ),
                ),
                (
                    "target",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="backlinks",
                        to="record.body",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("target", "relation", "source"), name="one_link")
                ],
            },
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(condition=models.Q(("routine", False)), fields=["entry"], name="body_written"),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(condition=models.Q(("routine", True)), fields=["entry"], name="body_routine"),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(
                condition=models.Q(("routine", False)),
                fields=["fleet_name", "entry"],
                name="body_written_by_fleet",
            ),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(fields=["fleet_name", "entry"], name="body_by_fleet"),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(
                condition=models.Q(("public", True)), fields=["fleet_name"], name="body_public_by_fleet"
            ),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(fields=["fleet_id", "kind"], name="body_by_fleet_and_kind"),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(fields=["kind", "entry"], name="body_by_kind"),
        ),
        migrations.AddIndex(
            model_name="body",
            index=models.Index(fields=["author", "entry"], name="body_by_author"),
        ),
    ]
