from django.db import migrations, models

from fleetops.fleets.migrations._operations import AddColumn


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0016_one_traffic_table"),
    ]

    operations = [
        migrations.AddField(
            model_name="fleet",
            name="learned_slots",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="replica",
            name="limit",
            field=models.CharField(default="setting", max_length=16),
        ),
        AddColumn(
            model_name="sample",
            name="assumed_slot_s",
            field=models.FloatField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="cache_queried_tokens",
            field=models.PositiveBigIntegerField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="cached_tokens",
            field=models.PositiveBigIntegerField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="client_retries",
            field=models.PositiveIntegerField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="cut_short_s",
            field=models.FloatField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="engine_queue_s",
            field=models.FloatField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="kv_measured_s",
            field=models.FloatField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="kv_used_s",
            field=models.FloatField(default=0),
        ),
        AddColumn(
            model_name="sample",
            name="preemptions",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AlterField(
            model_name="fleet",
            name="slots",
            field=models.PositiveIntegerField(default=0),
        ),
    ]
