"""Moves the imported and polled hours, byte for byte, into the table that has the measured traffic."""

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

MOVE = """
    INSERT INTO fleets_traffic (fleet_id, source, started_at, packed)
    SELECT fleet_id, 'imported', started_at, packed FROM sizing_hour
"""
MOVE_BACK = """
    INSERT INTO sizing_hour (fleet_id, started_at, packed)
    SELECT fleet_id, started_at, packed FROM fleets_traffic WHERE source = 'imported';
    DELETE FROM fleets_traffic WHERE source = 'imported'
"""


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0016_one_traffic_table"),
        ("sizing", "0005_reviewed_checks"),
    ]

    operations = [
        migrations.RunSQL(MOVE, MOVE_BACK),
        migrations.DeleteModel(name="Hour"),
        migrations.AlterField(
            model_name="check",
            name="reviewed",
            field=models.BooleanField(
                default=True,
                help_text="False until an outcome that lacks `target_kept` has been judged again.",
            ),
        ),
        migrations.AlterField(
            model_name="import",
            name="number",
            field=models.PositiveIntegerField(help_text="Numbered from 1 in each fleet."),
        ),
        migrations.AlterField(
            model_name="layer",
            name="source",
            field=models.ForeignKey(
                help_text="Empty for polled traffic.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="layers",
                to="sizing.import",
            ),
        ),
        migrations.AlterField(
            model_name="prometheus",
            name="due_at",
            field=models.DateTimeField(
                default=django.utils.timezone.now, help_text="When the next poll is due."
            ),
        ),
        migrations.AlterField(
            model_name="prometheus",
            name="queries",
            field=models.JSONField(
                blank=True, default=dict, help_text="PromQL that replaces vLLM's, by kind."
            ),
        ),
        migrations.AlterField(
            model_name="shape",
            name="imported_digest",
            field=models.CharField(
                blank=True, help_text="A hash of the imported counts that it used, if any.", max_length=64
            ),
        ),
        migrations.AlterField(
            model_name="shape",
            name="withdrawn",
            field=models.BooleanField(default=False, help_text="All of the cycle's traffic was withdrawn."),
        ),
    ]
