from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("sizing", "0007_rename_advice_runs_and_checks"),
    ]

    operations = [
        migrations.AddField(
            model_name="prometheus",
            name="token_file",
            field=models.TextField(
                blank=True, db_default="", default="", help_text="Read again at each poll."
            ),
        ),
        migrations.AlterField(
            model_name="prometheus",
            name="queries",
            field=models.JSONField(
                blank=True, default=dict, help_text="PromQL that replaces the default, by kind."
            ),
        ),
    ]
