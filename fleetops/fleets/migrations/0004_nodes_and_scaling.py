import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0003_engine_settings"),
        ("record", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Node",
            fields=[
                ("name", models.CharField(max_length=255, primary_key=True, serialize=False)),
                ("drained", models.BooleanField(default=False)),
                ("silent_since", models.DateTimeField(blank=True, null=True)),
                ("doubted", models.BooleanField(default=False)),
                ("lost", models.BooleanField(default=False)),
            ],
        ),
        migrations.CreateModel(
            name="Scaling",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("before", models.PositiveIntegerField()),
                ("after", models.PositiveIntegerField()),
                ("reason", models.TextField()),
                ("readings", models.JSONField()),
            ],
        ),
        migrations.RemoveField(
            model_name="replica",
            name="kv_cache_bytes",
        ),
        migrations.AddField(
            model_name="decision",
            name="begins_at",
            field=models.DateTimeField(default=django.utils.timezone.now),
        ),
        migrations.AddField(
            model_name="decision",
            name="ends_at",
            field=models.DateTimeField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="decision",
            name="queue_target_s",
            field=models.FloatField(default=1),
        ),
        migrations.AddField(
            model_name="decision",
            name="timed",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="fleet",
            name="alerts",
            field=models.JSONField(blank=True, default=dict),
        ),
        migrations.AddField(
            model_name="fleet",
            name="command",
            field=models.JSONField(blank=True, default=list, help_text="Its words. Never published."),
        ),
        migrations.AddField(
            model_name="fleet",
            name="memory_bytes",
            field=models.PositiveBigIntegerField(default=0, help_text="For each replica; 0 if not stated."),
        ),
        migrations.AddField(
            model_name="fleet",
            name="model_stamp",
            field=models.TextField(blank=True, help_text="Of a folder's files."),
        ),
        migrations.AddField(
            model_name="fleet",
            name="previous",
            field=models.JSONField(
                blank=True, help_text="Its fields before an update that is on trial.", null=True
            ),
        ),
        migrations.AddField(
            model_name="fleet",
            name="published_starts",
            field=models.JSONField(blank=True, default=dict),
        ),
        migrations.AddField(
            model_name="fleet",
            name="roll",
            field=models.CharField(default="new-first", max_length=16),
        ),
        migrations.AddField(
            model_name="fleet",
            name="slot_bytes",
            field=models.PositiveBigIntegerField(
                default=0, help_text="The KV cache that is planned for a slot."
            ),
        ),
        migrations.AddField(
            model_name="fleet",
            name="standby",
            field=models.BooleanField(default=True),
        ),
        migrations.AddField(
            model_name="fleet",
            name="start_timeout_s",
            field=models.FloatField(default=7200),
        ),
        migrations.AddField(
            model_name="fleet",
            name="updated_at",
            field=models.DateTimeField(default=django.utils.timezone.now, help_text="When that trial began."),
        ),
        migrations.AddField(
            model_name="fleet",
            name="weight_bytes",
            field=models.PositiveBigIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="replica",
            name="digest",
            field=models.CharField(blank=True, max_length=16),
        ),
        migrations.AddField(
            model_name="replica",
            name="gpu_ids",
            field=models.JSONField(blank=True, default=list),
        ),
        migrations.AddField(
            model_name="replica",
            name="granted_bytes",
            field=models.PositiveBigIntegerField(blank=True, null=True),
        ),
        migrations.AddField(
            model_name="replica",
            name="key",
            field=models.TextField(
                blank=True, help_text="What it demands of the routers. Only a launched one has it."
            ),
        ),
        migrations.AddField(
            model_name="replica",
            name="log",
            field=models.TextField(blank=True, help_text="The last lines, if it failed to start."),
        ),
        migrations.AddField(
            model_name="replica",
            name="phases",
            field=models.JSONField(blank=True, default=dict),
        ),
        migrations.AddField(
            model_name="replica",
            name="recipe",
            field=models.JSONField(
                default=dict, help_text="Its model and revision, or its command, and their settings."
            ),
        ),
        migrations.AddField(
            model_name="replica",
            name="setup",
            field=models.CharField(blank=True, max_length=16),
        ),
        migrations.AddField(
            model_name="replica",
            name="start_kind",
            field=models.CharField(blank=True, max_length=16),
        ),
        migrations.AddField(
            model_name="replica",
            name="unpublished",
            field=models.BooleanField(default=False),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=models.Index(fields=["fleet", "begins_at", "entry"], name="decision_by_beginning"),
        ),
        migrations.AddIndex(
            model_name="decision",
            index=models.Index(
                condition=models.Q(("timed", True)), fields=["begins_at"], name="timed_decisions"
            ),
        ),
        migrations.AddIndex(
            model_name="replica",
            index=models.Index(fields=["fleet", "ordered_at"], name="replica_by_order"),
        ),
        migrations.AddIndex(
            model_name="replica",
            index=models.Index(
                condition=models.Q(("unpublished", True)), fields=["fleet"], name="unpublished_starts"
            ),
        ),
        migrations.AddField(
            model_name="scaling",
            name="fleet",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="scalings", to="fleets.fleet"
            ),
        ),
    ]
