import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import fleetops.fleets.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("record", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Fleet",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=fleetops.fleets.models.new_fleet_id,
                        max_length=32,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=64)),
                ("slots", models.PositiveIntegerField(default=8)),
                ("model", models.TextField(blank=True)),
                ("revision", models.TextField(blank=True)),
                ("urls", models.JSONField(blank=True, default=list)),
                ("upstream_model", models.TextField(blank=True)),
                (
                    "model_name",
                    models.TextField(
                        blank=True, help_text="What servers that run elsewhere are said to serve."
                    ),
                ),
                ("device", models.TextField(blank=True)),
                (
                    "gpus",
                    models.PositiveIntegerField(
                        blank=True, help_text="For each replica; empty if unknown.", null=True
                    ),
                ),
                ("contact", models.TextField(blank=True)),
                (
                    "level",
                    models.CharField(
                        choices=[("lessons", "Lessons"), ("full", "Full"), ("private", "Private")],
                        default="lessons",
                        max_length=16,
                    ),
                ),
                ("own_key_required", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("removed_at", models.DateTimeField(blank=True, null=True)),
                (
                    "configuration",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="record.entry"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Decision",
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
                ("floor", models.PositiveIntegerField()),
                ("ceiling", models.PositiveIntegerField()),
                (
                    "fleet",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="decisions",
                        to="fleets.fleet",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Replica",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=fleetops.fleets.models.new_replica_id,
                        max_length=16,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("node", models.CharField(default="local", max_length=255)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("starting", "starting"),
                            ("ready", "ready"),
                            ("ejected", "ejected"),
                            ("draining", "draining"),
                            ("stopped", "stopped"),
                        ],
                        default="starting",
                        max_length=16,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("slots", models.PositiveIntegerField(default=8)),
                ("url", models.TextField(blank=True)),
                ("pid", models.PositiveIntegerField(blank=True, null=True)),
                ("served_model", models.TextField(blank=True)),
                ("device", models.TextField(blank=True)),
                ("cold_start_s", models.FloatField(blank=True, null=True)),
                ("failed", models.BooleanField(default=False)),
                ("ordered_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ready_at", models.DateTimeField(blank=True, null=True)),
                ("left_at", models.DateTimeField(blank=True, null=True)),
                ("stopped_at", models.DateTimeField(blank=True, db_index=True, null=True)),
                (
                    "fleet",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="replicas",
                        to="fleets.fleet",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Sample",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("started_at", models.DateTimeField()),
                ("ended_at", models.DateTimeField()),
                ("busy_slot_s", models.FloatField()),
                ("ready_slot_s", models.FloatField()),
                (
                    "queue_times",
                    models.JSONField(
                        help_text="Requests by the upper bound of their queue time, in milliseconds."
                    ),
                ),
                (
                    "fleet",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="samples", to="fleets.fleet"
                    ),
                ),
            ],
        ),
        migrations.AddConstraint(
            model_name="fleet",
            constraint=models.UniqueConstraint(
                condition=models.Q(("removed_at", None)), fields=("name",), name="one_live_name"
            ),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=models.Index(fields=["fleet", "entry"], name="decision_by_fleet"),
        ),
        migrations.AddIndex(
            model_name="sample",
            index=models.Index(fields=["fleet", "ended_at"], name="sample_by_time"),
        ),
    ]
