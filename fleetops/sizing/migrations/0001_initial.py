import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("fleets", "0005_cycles_and_observed_fleets"),
        ("record", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Prometheus",
            fields=[
                (
                    "fleet",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="prometheus",
                        serialize=False,
                        to="fleets.fleet",
                    ),
                ),
                ("url", models.TextField()),
                ("selector", models.TextField(blank=True)),
                (
                    "queries",
                    models.JSONField(
                        blank=True, default=dict, help_text="In place of vLLM's, by what each means."
                    ),
                ),
                (
                    "headers",
                    models.JSONField(blank=True, default=dict, help_text="Its credentials. Never shown."),
                ),
                ("polled_until", models.DateTimeField()),
                (
                    "due_at",
                    models.DateTimeField(
                        default=django.utils.timezone.now, help_text="When it is next asked."
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "Prometheus servers",
            },
        ),
        migrations.CreateModel(
            name="Check",
            fields=[
                (
                    "decision",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="checked",
                        serialize=False,
                        to="fleets.decision",
                    ),
                ),
                (
                    "entry",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="record.entry",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Consultation",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("question", models.JSONField()),
                ("asked_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "heard_at",
                    models.DateTimeField(
                        default=django.utils.timezone.now, help_text="When its worker last showed progress."
                    ),
                ),
                ("progress", models.FloatField(default=0)),
                ("advice", models.JSONField(blank=True, null=True)),
                ("fault", models.TextField(blank=True)),
                (
                    "fleet",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="consultations",
                        to="fleets.fleet",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Profile",
            fields=[
                (
                    "fleet",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="profile",
                        serialize=False,
                        to="fleets.fleet",
                    ),
                ),
                ("pace", models.JSONField()),
                ("measured_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "configuration",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="record.entry"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="UndatedImport",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("digest", models.CharField(max_length=64)),
                ("started_at", models.DateTimeField()),
                (
                    "fleet",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="undated_imports",
                        to="fleets.fleet",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Hour",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("started_at", models.DateTimeField()),
                ("packed", models.BinaryField()),
                (
                    "fleet",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="hours",
                        to="fleets.fleet",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("fleet", "started_at"), name="one_hour")],
            },
        ),
        migrations.CreateModel(
            name="Shape",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("began_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField()),
                ("peak_rate", models.FloatField(help_text="Requests a second. Never published.")),
                (
                    "entry",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="record.entry"
                    ),
                ),
                (
                    "fleet",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="shapes",
                        to="fleets.fleet",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("fleet", "began_at"), name="one_shape")],
            },
        ),
    ]
