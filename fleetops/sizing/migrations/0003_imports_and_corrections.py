import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0007_fill_in_samples"),
        ("record", "0003_unclear_outcomes_are_routine"),
        ("sizing", "0002_outdated_checks"),
    ]

    operations = [
        migrations.CreateModel(
            name="Import",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("number", models.PositiveIntegerField(help_text="Counts from 1 in each fleet.")),
                ("author", models.TextField(blank=True)),
                ("imported_at", models.DateTimeField(blank=True, null=True)),
                ("files", models.JSONField(blank=True, default=list)),
                ("began_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField()),
                ("requests", models.FloatField()),
                ("series", models.JSONField(blank=True, default=list)),
            ],
        ),
        migrations.CreateModel(
            name="Layer",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("started_at", models.DateTimeField()),
                ("packed", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="TrafficVersion",
            fields=[
                (
                    "fleet",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="fleets.fleet",
                    ),
                ),
                ("number", models.PositiveBigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Withdrawal",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("author", models.TextField()),
                ("withdrawn_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("reason", models.TextField()),
                ("began_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField()),
            ],
        ),
        migrations.AddField(
            model_name="shape",
            name="baseline_began_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="shape",
            name="baseline_ended_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="shape",
            name="change",
            field=models.PositiveSmallIntegerField(
                choices=[
                    (0, "None"),
                    (1, "Upgrade"),
                    (2, "Baseline"),
                    (3, "Poll"),
                    (4, "Import"),
                    (5, "Withdrawal"),
                ],
                default=0,
            ),
        ),
        migrations.AddField(
            model_name="shape",
            name="changed_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="shape",
            name="imported_digest",
            field=models.CharField(
                blank=True,
                help_text="Of the stored counts that it used. Empty if it used none.",
                max_length=64,
            ),
        ),
        migrations.AddField(
            model_name="shape",
            name="withdrawn",
            field=models.BooleanField(default=False, help_text="No traffic is left under the entry."),
        ),
        migrations.AddIndex(
            model_name="shape",
            index=models.Index(
                condition=models.Q(("change__gt", 0)), fields=["fleet"], name="changed_shapes"
            ),
        ),
        migrations.AddField(
            model_name="import",
            name="fleet",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="imports",
                to="fleets.fleet",
            ),
        ),
        migrations.AddField(
            model_name="undatedimport",
            name="source",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="places",
                to="sizing.import",
            ),
        ),
        migrations.AddField(
            model_name="layer",
            name="fleet",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="layers",
                to="fleets.fleet",
            ),
        ),
        migrations.AddField(
            model_name="layer",
            name="source",
            field=models.ForeignKey(
                help_text="Empty for what was polled.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="layers",
                to="sizing.import",
            ),
        ),
        migrations.AddField(
            model_name="withdrawal",
            name="source",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="withdrawals", to="sizing.import"
            ),
        ),
        migrations.AddConstraint(
            model_name="import",
            constraint=models.UniqueConstraint(fields=("fleet", "number"), name="one_import"),
        ),
        migrations.AddIndex(
            model_name="layer",
            index=models.Index(fields=["fleet", "started_at"], name="layer_by_hour"),
        ),
    ]
