"""Gives each row of traffic a source. The sizing app then moves its imported hours here."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0015_drop_backend_columns"),
    ]

    operations = [
        migrations.RemoveConstraint(
            model_name="traffic",
            name="one_block",
        ),
        migrations.AddField(
            model_name="traffic",
            name="source",
            field=models.CharField(
                choices=[
                    ("measured", "counted by this site's routers"),
                    ("imported", "imported from files or polled from Prometheus"),
                ],
                default="measured",
                max_length=8,
            ),
        ),
        migrations.AlterField(
            model_name="rollup",
            name="by_key",
            field=models.BinaryField(help_text="Each API key's usage, in MessagePack."),
        ),
        migrations.AlterField(
            model_name="rollup",
            name="total",
            field=models.BinaryField(help_text="The summed counts, in MessagePack."),
        ),
        migrations.AlterField(
            model_name="sample",
            name="by_replica",
            field=models.JSONField(
                default=dict, help_text="The same counts for each replica, without zeros."
            ),
        ),
        migrations.AlterField(
            model_name="sample",
            name="unplaced",
            field=models.IntegerField(default=0, help_text="Arrivals minus requests that got a slot."),
        ),
        migrations.AlterField(
            model_name="unroutedrollup",
            name="by_key",
            field=models.BinaryField(help_text="Each API key's usage, in MessagePack."),
        ),
        migrations.AddConstraint(
            model_name="traffic",
            constraint=models.UniqueConstraint(fields=("fleet", "source", "started_at"), name="one_block"),
        ),
    ]
